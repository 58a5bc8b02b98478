/* The table of options, and parsing by it. */
#include "cli.h"

#include <ctype.h>
#include <getopt.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define AT(field) offsetof(request, field)

/* clang-format off */
static const option_row options[] = {
    {FOR_INSPECT, "tensors", NULL, FLAG, AT(inspect.tensors), "list every tensor"},
    {FOR_INSPECT, "sparsity", NULL, FLAG, AT(inspect.sparsity), "count zeros by layer and tensor, and find N:M patterns"},

    {FOR_DOCTOR, "deep", NULL, FLAG, AT(doctor.deep), "read every byte: checksums, NaN, infinity, dead tensors"},

    {FOR_DIFF, "atol", "X", REAL, AT(diff.atol), "absolute tolerance (default: 0)"},
    {FOR_DIFF, "rtol", "X", REAL, AT(diff.rtol), "relative tolerance (default: 0)"},
    {FOR_DIFF, "logits", NULL, FLAG, AT(diff.logits), "compare what they compute (default: --rtol 1e-4)"},
    {FOR_DIFF, "save-update", "FILE", PATH, AT(diff.save_update), "write the tensors with which `patch` makes B of A"},
    {FOR_DIFF, "force", NULL, FLAG, AT(diff.force), "replace that file if it is there"},

    {FOR_CONVERT, "text-only", NULL, FLAG, AT(write.text_only), "write only the language model of a multimodal one"},

    {FOR_PATCH, "update", "SOURCE", PATHS, AT(updates), "an update_state_dict.pt, any checkpoint, or an adapter; repeatable"},

    {FOR_EVAL, "against", "BASE", PATH, AT(eval.against), "also measure KL divergence and top-1 agreement"},
    {FOR_EVAL, "task", "NAME=FILE", LIST, AT(tasks), "score a benchmark's items, or your own; repeatable"},
    {FOR_EVAL, "shots", "N", NATURAL, AT(eval.shots), "examples before each item (default: 0)"},
    {FOR_EVAL, "shots-from", "NAME=FILE", LIST, AT(shot_files), "a task's examples (default: its other items); repeatable"},
    {FOR_EVAL, "limit", "N", POSITIVE, AT(eval.limit), "take the first N items of each task"},
    {FOR_EVAL, "save-items", "FILE", PATH, AT(eval.save_items), "write each item's log-likelihoods, as JSON Lines"},
    {FOR_EVAL, "force", NULL, FLAG, AT(eval.force), "replace that file if it is there"},

    {FOR_GENERATE, "prompt", "TEXT", TEXT, AT(generate.prompt), "the text to continue (default: none)"},
    {FOR_GENERATE, "chat", NULL, FLAG, AT(generate.chat), "reply to it, through the model's chat template"},
    {FOR_GENERATE, "system", "TEXT", TEXT, AT(generate.system), "a system prompt for that chat"},
    {FOR_GENERATE, "max-tokens", "N", POSITIVE, AT(generate.max_tokens), "new tokens at most (default: 128)"},
    {FOR_GENERATE, "temperature", "T", REAL, AT(generate.temperature), "sample; 0, the default, takes the likeliest token"},

    {FOR_SCORE, "plot", "FILE.svg", PATH, AT(plot), "also draw the scores"},

    {FOR_DROP, "count", "N|SHARE", TEXT, AT(drop.count), "choose this many to drop: 4, 25% or 0.25"},
    {FOR_DROP, "method", "NAME", CHOICE, AT(drop.method), "similarity (default), consecutive, iterative or loss"},
    {FOR_DROP, "scores", "FILE", PATH, AT(drop.scores), "choose by what `score --json` printed"},
    {FOR_DROP, "blocks", "LIST", LAYERS, AT(blocks), "remove these blocks and renumber the rest"},
    {FOR_DROP, "attn", "LIST", LAYERS, AT(attn), "drop the attention of these blocks"},
    {FOR_DROP, "mlp", "LIST", LAYERS, AT(mlp), "drop the MLP of these blocks"},
    {FOR_DROP, "reserved", "FILE", PATH, AT(drop.reserved), "keep what LLM-Drop's reserved_layers.json lists"},
    {FOR_DROP, "target", "KIND", CHOICE, AT(drop.target), "what that file or --count counts: block, attn, mlp or all"},
    {FOR_DROP, "compact", NULL, FLAG, AT(drop.compact), "leave dropped sublayers out, and add a loader"},

    {FOR_PRUNE, "sparsity", "SHARE|N:M", TEXT, AT(prune.sparsity), "0.5, 50%, or 2:4 for 2 zeros in every 4"},
    {FOR_PRUNE, "method", "NAME", CHOICE, AT(prune.method), "magnitude, wanda, sparsegpt, admm or admm-rows (default)"},
    {FOR_PRUNE, "include", "PATTERN", LIST, AT(include), "prune only the matrices whose names match; repeatable"},
    {FOR_PRUNE, "exclude", "PATTERN", LIST, AT(exclude), "leave these as they are; repeatable"},
    {FOR_PRUNE, "save-update", "FILE", PATH, AT(prune.save_update), "also write LLM-Drop's update_state_dict.pt"},

    {FOR_SHEAR, "keep", "SHARE", TEXT, AT(shear.keep), "choose a shape with this share of the parameters: 75%"},
    {FOR_SHEAR, "parameters", "N", TEXT, AT(shear.parameters), "or with at most this many: 1.3B"},
    {FOR_SHEAR, "layers", "N", POSITIVE, AT(shear.layers), "blocks to keep"},
    {FOR_SHEAR, "heads", "N", POSITIVE, AT(shear.heads), "attention heads to keep"},
    {FOR_SHEAR, "kv-heads", "N", POSITIVE, AT(shear.kv_heads), "KV heads to keep; the others' heads go with them"},
    {FOR_SHEAR, "ffn", "N", POSITIVE, AT(shear.ffn), "MLP channels to keep, or each expert's"},
    {FOR_SHEAR, "hidden", "N", POSITIVE, AT(shear.hidden), "hidden channels to keep"},
    {FOR_SHEAR, "experts", "N", TEXT, AT(shear.experts), "routed experts that each layer keeps: 64, or 50%"},
    {FOR_SHEAR, "learn-masks", NULL, FLAG, AT(shear.learn_masks), "choose what stays by training masks with the weights"},
    {FOR_SHEAR, "tokens", "N", TEXT, AT(shear.tokens), "for so many tokens: 10M"},
    {FOR_SHEAR, "time", "TIME", TEXT, AT(shear.time), "or for so long: 30min"},
    {FOR_SHEAR, "method", "NAME", CHOICE, AT(shear.method), "as published: shearing for masks; reap or expert-drop"},
    {FOR_SHEAR, "lr", "X", REAL, AT(shear.learning_rate), "that recipe's peak rate for the weights (default: 1e-4)"},
    {FOR_SHEAR, "batch-tokens", "N", TEXT, AT(shear.batch_tokens), "its batch (default: for 3,200 steps, up to 131,072)"},
    {FOR_SHEAR, "reference-loss", "NAME=X", LIST, AT(reference_losses), "its loss for a domain to reach; repeatable"},
    {FOR_SHEAR, "masks", NULL, FLAG, AT(shear.masks), "cut by an LLM-Shearing run's L0 masks and config.pt"},
    {FOR_SHEAR, "upstream-export", NULL, FLAG, AT(shear.upstream_export), "reproduce LLM-Shearing's export, flaws and all"},

    {FOR_QUANTIZE, "type", "TYPE", CHOICE, AT(quantize.type), "llama.cpp's, such as q4_k_m; w4a16, w8a16, w3a16, w2a16; fp8"},
    {FOR_QUANTIZE, "bits", "X", REAL, AT(quantize.bits), "choose the types, to average at most X bits for each weight"},
    {FOR_QUANTIZE, "method", "NAME", CHOICE, AT(quantize.method), "rtn, imatrix, gptq, awq or gptq-search (default)"},
    {FOR_QUANTIZE, "save-imatrix", "FILE", PATH, AT(quantize.save_imatrix), "also write llama.cpp's importance matrix"},

    {FOR_SHRINK, "size", "SIZE|SHARE", SIZE_OR_SHARE, AT(shrink), "the most that DST may take: 4GB, or 25% of SRC's weights"},
    {FOR_SHRINK, "time", "TIME", TEXT, AT(shrink.time), "for the whole job, such as 1h; what is left goes to distilling"},
    {FOR_SHRINK, "task", "NAME=FILE", LIST, AT(tasks), "score the result and the original, as eval does; repeatable"},
    {FOR_SHRINK, "shots", "N", NATURAL, AT(shrink.shots), "examples before each item (default: 0)"},
    {FOR_SHRINK, "shots-from", "NAME=FILE", LIST, AT(shot_files), "a task's examples (default: its other items); repeatable"},
    {FOR_SHRINK, "limit", "N", POSITIVE, AT(shrink.limit), "take the first N items of each task"},
    {FOR_SHRINK, "plot", "FILE.svg", PATH, AT(plot), "also draw the candidates' KL divergence against their size"},

    {FOR_TRAIN, "tokens", "N", TEXT, AT(train.tokens), "train on so many: 128k, 10M"},
    {FOR_TRAIN, "time", "TIME", TEXT, AT(train.time), "or for so long: 90s, 30min, 2h"},
    {FOR_TRAIN, "teacher", "MODEL", PATH, AT(train.teacher), "distil from this model"},
    {FOR_TRAIN, "batch-tokens", "N", TEXT, AT(train.batch_tokens), "in a step (default: near the square root of --tokens)"},
    {FOR_TRAIN, "lr", "X", REAL, AT(train.learning_rate), "the peak learning rate (default: by the width and the batch)"},
    {FOR_TRAIN, "warmup", "N|SHARE", TEXT, AT(train.warmup), "the steps up to that peak (default: 5%)"},
    {FOR_TRAIN, "schedule", "NAME", CHOICE, AT(train.schedule), "after it: cosine (default), linear or constant"},
    {FOR_TRAIN, "final-lr", "X|SHARE", TEXT, AT(train.final_lr), "the rate at the end (default: 10%)"},
    {FOR_TRAIN, "weight-decay", "X", REAL, AT(train.weight_decay), "of matrices (default: 0)"},
    {FOR_TRAIN, "clip", "X", TEXT, AT(train.clip), "the gradients' greatest norm, or 0 for any (default: 1)"},
    {FOR_TRAIN, "betas", "X,Y", TEXT, AT(train.betas), "Adam's (default: 0.9,0.95)"},
    {FOR_TRAIN, "reference-loss", "NAME=X", LIST, AT(reference_losses), "the loss that a domain is to reach; repeatable"},
    {FOR_TRAIN, "fixed-mix", NULL, FLAG, AT(train.fixed_mix), "keep the domains' proportions, even with a teacher"},
    {FOR_TRAIN, "eval-interval", "N", POSITIVE, AT(train.eval_interval), "measure each domain's loss every N steps"},
    {FOR_TRAIN, "eval-tokens", "N", TEXT, AT(train.eval_tokens), "on so many tokens; as many more are held out"},
    {FOR_TRAIN, "save-interval", "N", POSITIVE, AT(train.save_interval), "checkpoint every N steps (default: in 2% of the time)"},
    {FOR_TRAIN, "plot", "FILE.svg", PATH, AT(plot), "also draw the loss"},

    {FOR_DEVICES, "check", NULL, FLAG, AT(devices.check), "compare every operation with a reference"},
    {FOR_DEVICES, "device", "NAME", CHOICE, AT(devices.device), "only this one: cpu, cuda or cuda:N"},

    {FOR_HEALERS, "heal", NULL, FLAG, AT(calibration.heal), "refit what is left (default without --method or a list)"},
    {FOR_HEALERS, "no-heal", NULL, FLAG, AT(calibration.no_heal), "do not"},
    {FOR_HEALERS, "recover", "LENGTH", TEXT, AT(calibration.recover), "then distil from the original: 2M tokens, or 30min"},
    {FOR_CUTS, "plot", "FILE.svg", PATH, AT(plot), "also draw the loss of any training"},

    {FOR_WINDOWS, "data", "FILE[:WEIGHT]", PATHS, AT(data), "texts, chats or tokens: a file, a folder or -; repeat to mix"},
    {FOR_WINDOWS, "text-field", "NAME", TEXT, AT(engine.text_field), "the field or column to read (default: the evident one)"},
    {FOR_WINDOWS, "shuffle", NULL, FLAG, AT(engine.shuffle), "draw windows at random, across documents"},
    {FOR_WINDOWS, "no-shuffle", NULL, FLAG, AT(engine.no_shuffle), "take the first windows (not the default to quantise or train)"},
    {FOR_WINDOWS, "seq-len", "N", POSITIVE, AT(engine.window_tokens), "tokens in a window (default: 512)"},
    {FOR_WINDOWS, "samples", "N", POSITIVE, AT(engine.samples), "how many windows (default: all, or enough to calibrate)"},
    {FOR_ENGINE, "seed", "N", NATURAL, AT(engine.seed), "for whatever is random (default: 0)"},
    {FOR_ENGINE, "memory", "SIZE", SIZE, AT(engine.memory_bytes), "such as 8GB (default: half of what is allowed)"},
    {FOR_ENGINE, "scratch", "DIR", FOLDER, AT(engine.scratch), "for what does not fit (default: beside DST, or $TMPDIR)"},
    {FOR_ENGINE, "precision", "TYPE", CHOICE, AT(engine.precision), "f32 or bf16, for the factors of matrix products"},
    {FOR_ENGINE, "device", "NAME", CHOICE, AT(engine.device), "cpu (default), cuda or cuda:N"},
    {FOR_ENGINE, "device-memory", "SIZE", SIZE, AT(engine.device_memory_bytes), "such as 16GB (default: what is free on the card)"},

    {FOR_WRITERS, "to", "LAYOUT", CHOICE, AT(write.layout), "hf (default), hf-bin, meta, mistral, composer, gguf, safetensors, torch"},
    {FOR_WRITERS, "dtype", "TYPE", CHOICE, AT(write.dtype), "f32, f16, bf16, fp8, w4a16, q4_k_m, ... (default: the source's)"},
    {FOR_WRITERS, "format", "NAME", CHOICE, AT(write.format), "of quantised weights: gguf, compressed-tensors, gptq or awq"},
    {FOR_WRITERS, "group-size", "N", POSITIVE, AT(write.group_size), "inputs that share a scale, or -1 for whole rows (default: 128)"},
    {FOR_WRITERS, "pure", NULL, FLAG, AT(write.pure), "one type for every matrix: no GGUF mix, and the head too"},
    {FOR_WRITERS, "imatrix", "FILE", PATH, AT(write.imatrix), "weight the rounding by llama.cpp's importance matrix"},
    {FOR_WRITERS, "max-shard-size", "SIZE", SIZE, AT(write.max_shard_bytes), "such as 500MB or 2GiB (default: 5GB)"},
    {FOR_WRITERS, "mp", "N", POSITIVE, AT(write.ranks), "ranks in Meta's layout (default: the source's)"},
    {FOR_WRITERS, "checklist", NULL, FLAG, AT(write.checklist), "add Meta's checklist.chk, at the cost of an MD5 pass"},
    {FOR_WRITERS, "instruct", NULL, FLAG, AT(write.instruct), "add the Llama generation's stop tokens and chat format"},
    {FOR_WRITERS, "chat-template", "FILE", PATH, AT(write.chat_template), "add this Jinja chat template"},
    {FOR_WRITERS, "dry-run", NULL, FLAG, AT(write.dry_run), "print the plan and write nothing"},
    {FOR_WRITERS, "force", NULL, FLAG, AT(write.force), "replace a checkpoint that is already there"},
    {FOR_WRITERS, "no-sync", NULL, FLAG, AT(write.no_sync), "skip the flush to disk"},

    {FOR_READERS, "from", "LAYOUT", CHOICE, AT(read.layout), "which model to read, where a folder holds several"},
    {FOR_READERS, "like", "MODEL", PATH, AT(read.like), "borrow the config and tokenizer that the source lacks"},
    {FOR_READERS, "set", "KEY=VALUE", LIST, AT(settings), "set a Hugging Face config key; a trailing KEY=VALUE does too"},
    {FOR_READERS, "tokenizer", "PATH", PATH, AT(read.tokenizer), "use this tokenizer"},

    {FOR_ALL, "json", NULL, FLAG, AT(json), "print one JSON object"},
    {FOR_ALL, "quiet", NULL, FLAG, AT(quiet), "no progress and no notes"},
    {FOR_ALL, "progress", NULL, FLAG, AT(progress), "show it even in a log, as a line every 10 seconds"},
    {FOR_ALL, "threads", "N", POSITIVE, AT(threads), "default: the cores that this process may use"},
    {FOR_HELP, "help", NULL, FLAG, AT(help), "print this help"},
};

/* What a shell offers for each CHOICE. It is the library that validates the value. */
static const struct {
    size_t offset;
    const char *words;
} choices[] = {
    {AT(drop.method), "similarity consecutive iterative loss"},
    {AT(drop.target), "block attn mlp all"},
    {AT(prune.method), "magnitude wanda sparsegpt admm admm-rows"},
    {AT(shear.method), "shearing reap expert-drop"},
    {AT(quantize.type), "q2_k q3_k_s q3_k_m q3_k_l q4_0 q4_1 q4_k_s q4_k_m iq4_nl iq4_xs q5_0 q5_1 q5_k_s q5_k_m q6_k q8_0 w2a16 w3a16 w4a16 w4a16_asym w8a16 fp8"},
    {AT(quantize.method), "rtn imatrix gptq awq gptq-search"},
    {AT(train.schedule), "cosine linear constant"},
    {AT(devices.device), "cpu cuda"},
    {AT(engine.precision), "f32 bf16"},
    {AT(engine.device), "cpu cuda"},
    {AT(write.layout), "hf hf-bin meta mistral composer gguf safetensors torch"},
    {AT(write.dtype), "f32 f16 bf16 f64 fp8 w8a16 w4a16 w3a16 w2a16 "
                      "q8_0 q6_k q5_k_m q5_k_s q5_1 q5_0 q4_k_m q4_k_s "
                      "q4_1 q4_0 iq4_nl iq4_xs q3_k_l q3_k_m q3_k_s q2_k q2_k_s"},
    {AT(write.format), "gguf compressed-tensors gptq awq"},
    {AT(read.layout), "hf hf-bin meta mistral composer megatron dcp zero verl torchtune litgpt gguf safetensors torch"},
};
/* clang-format on */

const option_row *option_at(const command *c, size_t index)
{
    for (size_t i = 0; i < COUNT(options); i++)
        if ((!c || options[i].group & groups_of(c)) && index-- == 0)
            return &options[i];
    return NULL;
}

const char *choices_of(const option_row *option)
{
    for (size_t i = 0; i < COUNT(choices); i++)
        if (choices[i].offset == option->offset)
            return choices[i].words;
    return NULL;
}

/* "5GB" is decimal and "5GiB" binary, as in transformers. */
static bool parse_size(const char *text, uint64_t *bytes)
{
    static const char prefixes[] = "KMGT";
    char *unit;
    double size = strtod(text, &unit);
    unit += strspn(unit, " ");
    for (size_t i = 0; prefixes[i]; i++) {
        if (strncasecmp(unit, &prefixes[i], 1) == 0) {
            bool binary = strncasecmp(unit + 1, "i", 1) == 0;
            size *= pow(binary ? 1024 : 1000, (double)i + 1);
            unit += 1 + binary;
            break;
        }
    }
    bool ok = size >= 1 && size < 0x1p63 && (!*unit || strcasecmp(unit, "B") == 0);
    *bytes = ok ? (uint64_t)size : 0;
    return ok;
}

/* A number below 1 is a share too. */
static bool parse_size_or_share(const char *text, tsr_shrink_options *shrink)
{
    char *unit;
    double number = strtod(text, &unit);
    unit += strspn(unit, " ");
    bool is_percentage = strcmp(unit, "%") == 0, is_share = is_percentage || (!*unit && number < 1);
    shrink->max_bytes = 0;
    shrink->share = !is_share ? 0 : is_percentage ? number / 100 : number;
    return is_share ? number > 0 : parse_size(text, &shrink->max_bytes);
}

static void append(const char **list, const char *item)
{
    while (*list)
        list++;
    *list = item;
}

static bool join(char **list, const char *more)
{
    char *joined;
    if (asprintf(&joined, "%s%s%s", *list ? *list : "", *list ? ";" : "", more) < 0)
        return false;
    free(*list);
    *list = joined;
    return true;
}

static bool take_value(const option_row *option, const char *text, request *r)
{
    void *field = (char *)r + option->offset;
    const char *expected = NULL;
    char *end;
    switch (option->kind) {
    case FLAG: *(bool *)field = true; break;
    case TEXT:
    case PATH:
    case FOLDER:
    case CHOICE: *(const char **)field = text; break;
    case LIST:
    case PATHS: append(*(const char ***)field, text); break;
    case LAYERS: return join(field, text) || complain(r, "", "out of memory");
    case SIZE: expected = parse_size(text, field) ? NULL : "a size such as 500MB or 2GiB"; break;
    case SIZE_OR_SHARE:
        expected =
            parse_size_or_share(text, field) ? NULL : "a size such as 4GB, or a share such as 25%";
        break;
    case POSITIVE:
        *(int64_t *)field = strtoll(text, &end, 10);
        if (option->offset == AT(write.group_size) && strcmp(text, "-1") == 0)
            break; /* for whole rows, as the formats' configs have it */
        expected = *end || *(int64_t *)field < 1 || *(int64_t *)field > INT32_MAX
                       ? "a whole number from 1 up"
                       : NULL;
        break;
    case NATURAL:
        *(uint64_t *)field = strtoull(text, &end, 10);
        expected = !*text || text[strspn(text, "0123456789")] ? "a whole number from 0 up" : NULL;
        break;
    case REAL:
        *(double *)field = strtod(text, &end);
        expected = end == text || *end || !(*(double *)field >= 0) ? "a number from 0 up" : NULL;
        if (strcmp(option->name, "lr") == 0 && (expected || *(double *)field == 0))
            expected = "a number above 0, such as 1e-4";
        break;
    }
    return !expected || complain(r, "", "--%s needs %s, not '%s'", option->name, expected, text);
}

/* ---- Repeats: the last value counts, as scripts that override their own defaults expect ------ */

static void note_repeat(request *r, repeat noted)
{
    repeat *end = r->repeats;
    while (end->option)
        end++;
    *end = noted;
}

/* Whether a value was read otherwise than the one before it. "1GB" and "1000MB" agree. */
static bool disagree(const option_row *option, const request *before, const request *after)
{
    const void *a = (const char *)before + option->offset,
               *b = (const char *)after + option->offset;
    if (option->kind == FLAG || option->kind >= LIST)
        return false;
    if (option->kind == SIZE_OR_SHARE)
        return before->shrink.max_bytes != after->shrink.max_bytes ||
               before->shrink.share != after->shrink.share;
    if (option->kind >= POSITIVE)
        return memcmp(a, b, sizeof(uint64_t)) != 0;
    return strcmp(*(const char *const *)a, *(const char *const *)b) != 0;
}

/* *last is the text that the option was given before, or NULL. */
static bool take_option(const option_row *option, const char *text, const char **last, request *r)
{
    request before = *r;
    if (!take_value(option, text, r))
        return false;
    if (*last && disagree(option, &before, r))
        note_repeat(r, (repeat){option->name, *last, text});
    *last = text;
    return true;
}

static void note_repeated_keys(request *r)
{
    for (const char **setting = r->settings; *setting; setting++) {
        const char **next = setting + 1;
        while (*next && strncmp(*setting, *next, strcspn(*setting, "=") + 1) != 0)
            next++;
        if (*next && strcmp(*setting, *next) != 0)
            note_repeat(r, (repeat){"set", *setting, *next});
    }
}

void warn_of_repeats(tsr_context *context, const request *r)
{
    for (const repeat *each = r->repeats; each->option; each++) {
        char message[1024];
        snprintf(message, sizeof message, "--%s '%s' is ignored, because --%s '%s' comes after it",
                 each->option, each->ignored, each->option, each->taken);
        tsr_context_warn(context, "repeated-option", message, "give only the one that you mean");
    }
}

/* ---- Arguments ------------------------------------------------------------------------------ */

/* getopt takes abbreviations, which a later option could make ambiguous under a script's feet. */
static bool is_spelt_out(const char *argument, const option_row *option)
{
    return strcspn(argument, "=") == strlen("--") + strlen(option->name);
}

/* The option that an argument spells in another way, or is the start of. NULL if it could be two.
 */
static const option_row *option_meant(const command *c, const char *argument)
{
    const char *name = argument + strspn(argument, "-");
    size_t length = strcspn(name, "="), count = 0;
    const option_row *option, *meant = NULL;
    for (size_t i = 0; (option = option_at(c, i)); i++) {
        size_t same = 0;
        while (same < length &&
               option->name[same] == (name[same] == '_' ? '-' : tolower((unsigned char)name[same])))
            same++;
        if (same == length && !option->name[same])
            return option;
        meant = same == length ? option : meant;
        count += same == length;
    }
    return count == 1 ? meant : NULL;
}

static bool refuse_option(const command *c, const request *r, const char *argument, const char *fix)
{
    const option_row *meant = option_meant(c, argument);
    char guess[64];
    if (meant)
        snprintf(guess, sizeof guess, "did you mean --%s%s%s?", meant->name,
                 meant->value ? " " : "", meant->value ? meant->value : "");
    return complain(r, meant ? guess : fix, "%s has no option %s", c->name, argument);
}

/* An argument past the operands. A prompt, such as "1+1=", may look a little like a setting. */
static bool take_setting(const command *c, request *r, const char *argument, const char *fix)
{
    const char *end = argument;
    while (isalnum((unsigned char)*end) || (*end && strchr("_.-", *end)))
        end++;
    bool is_prompt = (c->groups & FOR_GENERATE) && *end != '=';
    if (is_prompt || !strchr(argument, '=') || !reads_a_model(c))
        return complain(r, is_prompt ? "give the text to continue as --prompt 'TEXT'" : fix,
                        "unexpected argument '%s'", argument);
    append(r->settings, argument);
    return true;
}

static void list_sources(request *r)
{
    r->engine.data = r->data[0];
    for (size_t i = 0; r->data[i] && r->data[i + 1]; i++) {
        r->sources[i] = (tsr_data_source){.size = sizeof *r->sources, .path = r->data[i + 1]};
        r->source_list[i] = &r->sources[i];
    }
}

bool parse_arguments(const command *c, int argc, char **argv, request *r)
{
    enum { OPERAND = 1, FIRST_OPTION = 256 };
    struct option longs[COUNT(options) + 1] = {{0}};
    for (size_t i = 0; option_at(c, i); i++)
        longs[i] = (struct option){option_at(c, i)->name, option_at(c, i)->kind != FLAG, NULL,
                                   FIRST_OPTION + (int)i};
    const char *last[COUNT(options)] = {0};
    char fix[64];
    snprintf(fix, sizeof fix, "see `tonsor %s --help`", c->name);

    /* Operands gather at the front of argv, in places that have been read already. */
    int count = 0;
    for (int at = optind, code; (code = getopt_long(argc, argv, "-:hq", longs, NULL)) != -1;
         at = optind) {
        const option_row *option =
            code >= FIRST_OPTION ? option_at(c, (size_t)(code - FIRST_OPTION)) : NULL;
        if (code == OPERAND)
            argv[count++] = optarg;
        else if (code == 'h')
            r->help = true;
        else if (code == 'q')
            r->quiet = true;
        else if (code == ':')
            return complain(r, fix, "%s needs a value", argv[at]);
        else if (!option || !is_spelt_out(argv[at], option))
            return refuse_option(c, r, argv[at], fix);
        else if (!take_option(option, optarg, &last[option - options], r))
            return false;
    }
    while (optind < argc)
        argv[count++] = argv[optind++];

    int taken = 0;
    for (; taken < MAX_OPERANDS && c->operands[taken] && !r->help; taken++) {
        if (taken == count)
            return complain(r, fix, "%s needs %s", c->name, c->operands[taken]);
        r->operands[taken] = argv[taken];
    }
    for (; taken < count && !r->help; taken++)
        if (!take_setting(c, r, argv[taken], fix))
            return false;
    note_repeated_keys(r);
    list_sources(r);
    return true;
}
