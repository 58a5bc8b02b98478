/* The reports of drop, prune, shear, quantize and shrink, for people. */
#include "cli.h"

#include <ctype.h>
#include <inttypes.h>
#include <string.h>

/* Whether the cut that healing was held against is the same cut, and not a quicker one. */
static bool unhealed_is_same_cut(json_object *report)
{
    json_object *unhealed = member(report, "unhealed");
    const char *method = text_of(unhealed, "method");
    return member(unhealed, "learned_masks") ||
           (count_of(unhealed, "windows") == count_of(member(report, "calibration"), "windows") &&
            (!*method || strcmp(method, text_of(report, "method")) == 0));
}

static void show_quality(json_object *report)
{
    json_object *calibration = member(report, "calibration");
    if (!member(report, "perplexity_after"))
        return;
    printf("perplexity: %.5g -> %.5g", real_of(report, "perplexity_before"),
           real_of(report, "perplexity_after"));
    if (json_object_get_boolean(member(report, "recovered")))
        printf(" (%.5g before recovering on %s tokens)", real_of(report, "perplexity_unrecovered"),
               count_text(count_of(member(report, "recovery"), "tokens")).text);
    else if (json_object_get_boolean(member(report, "healed")))
        printf(" (%.5g %s)", real_of(report, "perplexity_unhealed"),
               unhealed_is_same_cut(report) ? "before healing" : "for a quick unhealed cut");
    uint64_t windows = count_of(calibration, "held_out_windows");
    printf(" on %" PRIu64 " held-out window%s of %s\n", windows, windows == 1 ? "" : "s",
           member(calibration, "data") ? "the data" : "its own text");
    printf("KL divergence: %.3g, top-1 agreement: %.1f%%\n", real_of(report, "kl_divergence"),
           100 * real_of(report, "top1_agreement"));
}

static void show_candidate(json_object *each, json_object *calibration)
{
    double share = real_of(each, "healing_share");
    bool has_masks = member(each, "learned_masks");
    if (json_object_get_boolean(member(each, "recovered"))) {
        fputs("recovered", stdout);
    } else if (share > 0) {
        fputs(has_masks ? "as the masks chose, healed" : "healed", stdout);
        if (share < 1)
            printf(", %.0f%% of the way", 100 * share);
    } else if (has_masks) {
        fputs("trained with the masks", stdout);
    } else {
        bool is_quick = count_of(each, "windows") < count_of(calibration, "windows");
        fputs(is_quick ? "unhealed, quickly" : "unhealed", stdout);
    }
}

static void show_candidates(json_object *report)
{
    json_object *list = member(report, "candidates"), *calibration = member(report, "calibration");
    if (length_of(list) < 2)
        return;
    puts("candidates, by KL divergence on the validation windows:");
    for (size_t i = 0; i < length_of(list); i++) {
        json_object *each = json_object_array_get_idx(list, i);
        printf("  %-9.3g ", real_of(each, "kl_divergence"));
        show_candidate(each, calibration);
        puts(json_object_get_boolean(member(each, "chosen")) ? " (chosen)" : "");
    }
}

/* Each on one line, so that they can be compared. */
static void show_reply(json_object *exchange, const char *key)
{
    char line[1024];
    size_t length = 0;
    for (const char *c = text_of(exchange, key); *c && length + 1 < sizeof line; c++)
        if (!isspace((unsigned char)*c))
            line[length++] = *c;
        else if (length && line[length - 1] != ' ')
            line[length++] = ' ';
    line[length] = '\0';
    printf("  %-7s ", key);
    print_safely(stdout, line);
    putchar('\n');
}

void show_replies(json_object *report)
{
    json_object *list = member(report, "replies");
    for (size_t i = 0; i < length_of(list); i++) {
        json_object *exchange = json_object_array_get_idx(list, i);
        printf("> %s\n", text_of(exchange, "prompt"));
        show_reply(exchange, "before");
        show_reply(exchange, "after");
    }
}

static void show_types(json_object *report)
{
    json_object *counts = member(report, "quantized");
    if (!counts)
        return;
    const char *before = "quantised ";
    json_object_object_foreach(counts, type, count)
    {
        printf("%s%" PRIu64 " %sto %s", before, json_object_get_uint64(count),
               *before == ',' ? "" : "matrices ", type);
        before = ", ";
    }
    if (member(report, "group_size"))
        printf(" in groups of %" PRIu64, count_of(report, "group_size"));
    printf(", by %s: %.2f bits per weight\n", text_of(report, "quantizer"),
           real_of(report, "bits_per_weight"));
}

static void show_shares(json_object *report)
{
    json_object *shares = member(member(report, "budget"), "shares");
    if (!shares)
        return;
    const char *before = "of their weights: ";
    json_object_object_foreach(shares, type, share)
    {
        printf("%s%.1f%% %s", before, 100 * json_object_get_double(share), type);
        before = ", ";
    }
    putchar('\n');
}

static void show_parameters(json_object *report)
{
    uint64_t before = count_of(report, "parameters_before"), after = count_of(report, "parameters");
    if (after != before)
        printf("parameters: %s -> %s (%.1f%%)\n", count_text(before).text, count_text(after).text,
               100 * (double)after / (double)before);
}

static void show_outcome(json_object *report)
{
    show_types(report);
    show_shares(report);
    show_parameters(report);
    if (member(report, "weight_bytes"))
        printf("size: %s -> %s\n", size_text(count_of(report, "weight_bytes_before")).text,
               size_text(count_of(report, "weight_bytes")).text);
    show_candidates(report);
    show_quality(report);
    show_replies(report);
    show_written(report);
}

static void show_dropped(json_object *report)
{
    static const char *const kinds[][2] = {
        {"blocks", "blocks"}, {"attn", "attention"}, {"mlp", "MLPs"}};
    for (size_t k = 0; k < COUNT(kinds); k++) {
        json_object *layers = member(member(report, "dropped"), kinds[k][0]);
        if (!length_of(layers))
            continue;
        printf("dropped %s:", kinds[k][1]);
        for (size_t i = 0; i < length_of(layers); i++)
            printf("%s %" PRIu64, i ? "," : "",
                   json_object_get_uint64(json_object_array_get_idx(layers, i)));
        putchar('\n');
    }
}

void show_drop(json_object *report)
{
    show_dropped(report);
    show_outcome(report);
}

void show_prune(json_object *report)
{
    if (member(report, "sparsity"))
        printf("pruned %" PRIu64 " matrices by %s: %.1f%% of the blocks' weights are zeros%s%s\n",
               count_of(report, "pruned"), text_of(report, "method"),
               100 * real_of(report, "sparsity"),
               member(report, "sparsity_pattern") ? ", in the pattern " : "",
               text_of(report, "sparsity_pattern"));
    show_outcome(report);
    if (member(report, "update"))
        show_saved_update(member(report, "update"));
}

void show_quantize(json_object *report)
{
    show_outcome(report);
    if (member(report, "imatrix")) {
        fputs("wrote the imatrix to ", stdout);
        print_safely(stdout, text_of(report, "imatrix"));
        putchar('\n');
    }
}

static void show_learning(json_object *learning)
{
    if (!learning)
        return;
    printf("learned masks on %s tokens, in %" PRIu64 " steps",
           count_text(count_of(learning, "tokens")).text, count_of(learning, "steps"));
    const char *before = "; sparsity reached: ";
    json_object_object_foreach(member(learning, "masks"), name, mask)
    {
        printf("%s%s %.0f%% of %.0f%%", before, name, 100 * real_of(mask, "expected_sparsity"),
               100 * real_of(mask, "target_sparsity"));
        before = ", ";
    }
    putchar('\n');
}

void show_shear(json_object *report)
{
    static const char *const sizes[][2] = {{"layers", "layers"}, {"hidden", "hidden"},
                                           {"heads", "heads"},   {"kv_heads", "KV heads"},
                                           {"ffn", "ffn"},       {"experts", "experts"}};
    for (size_t i = 0; i < COUNT(sizes) && member(member(report, "shape"), sizes[i][0]); i++)
        printf("%s%s %" PRIu64 " -> %" PRIu64, i ? ", " : "", sizes[i][1],
               count_of(member(report, "shape_before"), sizes[i][0]),
               count_of(member(report, "shape"), sizes[i][0]));
    putchar('\n');
    show_learning(member(report, "learning"));
    show_dropped(report);
    show_outcome(report);
}

/* ---- shrink --------------------------------------------------------------------------------- */

static void show_mix(json_object *report, json_object *shape)
{
    static const char *const sizes[][2] = {
        {"layers", "blocks"}, {"ffn", "MLP channels"}, {"experts", "experts"}};
    const char *before = "quantising with ";
    for (size_t i = 0; i < COUNT(sizes); i++) {
        uint64_t whole = count_of(member(report, "shape_before"), sizes[i][0]),
                 kept = count_of(shape, sizes[i][0]);
        if (kept == whole)
            continue;
        printf("%s%" PRIu64 " of %" PRIu64 " %s", before, kept, whole, sizes[i][1]);
        before = " and ";
    }
    if (*before != ' ')
        fputs("quantising alone", stdout);
}

static bool is_alike(json_object *a, json_object *b)
{
    return strcmp(text_of(a, "basis"), text_of(b, "basis")) == 0 &&
           json_object_equal(member(a, "cuts"), member(b, "cuts"));
}

/* Of each curve of estimates, that is the last which fits. */
static void show_rivals(json_object *report, const char *basis, const char *heading)
{
    json_object *list = member(report, "candidates");
    uint64_t limit = count_of(report, "max_bytes");
    for (size_t i = 0; i < length_of(list); i++) {
        json_object *each = json_object_array_get_idx(list, i),
                    *next = json_object_array_get_idx(list, i + 1);
        bool is_outdone = strcmp(basis, "estimate") == 0 && next && is_alike(each, next) &&
                          count_of(next, "bytes") > count_of(each, "bytes") &&
                          count_of(next, "bytes") <= limit;
        if (strcmp(text_of(each, "basis"), basis) != 0 || count_of(each, "bytes") > limit ||
            is_outdone)
            continue;
        printf("%s  %-9.3g ", heading, real_of(each, "kl_divergence"));
        show_mix(report, member(each, "shape"));
        putchar('\n');
        heading = "";
    }
}

void show_shrink(json_object *report)
{
    json_object *steps = member(report, "steps");
    show_rivals(report, "estimate", "KL divergence at this size, estimated before healing:\n");
    show_rivals(report, "trial", "KL divergence in trials:\n");
    if (member(report, "quantizer") && member(report, "candidates")) {
        fputs("chose ", stdout);
        show_mix(report, member(report, "shape"));
        putchar('\n');
    }
    puts("as plain commands:");
    for (size_t i = 0; i < length_of(steps); i++) {
        fputs("  ", stdout);
        print_safely(stdout, json_object_get_string(json_object_array_get_idx(steps, i)));
        putchar('\n');
    }
    show_types(report);
    if (count_of(report, "parameters") < count_of(report, "parameters_before"))
        show_parameters(report);
    show_quality(report);
    if (member(report, "tasks"))
        show_tasks(member(report, "tasks"));
    show_replies(report);
    show_written(report);
}
