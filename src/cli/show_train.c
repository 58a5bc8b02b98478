/* The report of train, for people. */
#include "cli.h"

#include <inttypes.h>
#include <math.h>

static void show_run(json_object *report)
{
    if (json_object_get_boolean(member(report, "dry_run")))
        fputs("would train", stdout);
    else
        fputs("trained", stdout);
    if (member(report, "steps"))
        printf(" on %s tokens, in %s steps of", count_text(count_of(report, "tokens")).text,
               count_text(count_of(report, "steps")).text);
    else
        fputs(" in steps of", stdout);
    printf(" %s at a peak rate of %g", count_text(count_of(report, "batch_tokens")).text,
           real_of(report, "learning_rate"));
    if (member(report, "tokens_per_second"))
        printf(": %s tokens a second",
               count_text((uint64_t)round(real_of(report, "tokens_per_second"))).text);
    putchar('\n');
    if (count_of(report, "sparse_matrices"))
        printf("kept the zeros of %" PRIu64 " sparse matrices\n",
               count_of(report, "sparse_matrices"));
}

static void show_loss(json_object *domain, const char *key)
{
    if (member(domain, key))
        printf("  %9.4f", real_of(domain, key));
    else
        printf("  %9s", "-");
}

static void show_domains(json_object *domains)
{
    if (length_of(domains) < 2)
        return;
    printf("%10s  %15s  %9s  %9s  domain\n", "proportion", "tokens", "loss", "reference");
    for (size_t i = 0; i < length_of(domains); i++) {
        json_object *domain = json_object_array_get_idx(domains, i);
        printf("%10.4f  %15s", real_of(domain, "proportion"),
               count_text(count_of(domain, "tokens")).text);
        show_loss(domain, "loss");
        show_loss(domain, "reference_loss");
        fputs("  ", stdout);
        print_safely(stdout, text_of(domain, "name"));
        putchar('\n');
    }
}

static void show_quality(json_object *report)
{
    json_object *text = member(report, "text");
    if (!member(report, "perplexity_after"))
        return;
    printf("perplexity: %.5g -> %.5g", real_of(report, "perplexity_before"),
           real_of(report, "perplexity_after"));
    if (member(report, "teacher"))
        printf(" (the teacher's is %.5g)", real_of(report, "perplexity_teacher"));
    uint64_t windows = count_of(text, "held_out_windows");
    printf(" on %" PRIu64 " held-out window%s of %s\n", windows, windows == 1 ? "" : "s",
           member(text, "data") ? "the data" : "the teacher's text");
    if (member(report, "teacher"))
        printf("KL divergence: %.3g -> %.3g, top-1 agreement: %.1f%%\n",
               real_of(report, "kl_divergence_before"), real_of(report, "kl_divergence"),
               100 * real_of(report, "top1_agreement"));
}

void show_train(json_object *report)
{
    show_run(report);
    show_domains(member(report, "domains"));
    show_quality(report);
    show_replies(report);
    show_written(report);
}
