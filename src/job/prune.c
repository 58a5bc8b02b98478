/* prune: make the blocks' matrices sparse. */
#include <fnmatch.h>

#include "base/context.h"
#include "edit/sparsity.h"
#include "job/compress_job.h"
#include "job/job.h"

typedef struct {
    const char *source, *destination;
    const tsr_read_options *read;
    const tsr_write_options *write;
    const tsr_prune_options *options;
} arguments;

static bool parse_sparsity(tsr_scope *sc, const char *text, tsr_sparsity *s)
{
    uint64_t pattern[2];
    if (!text)
        return tsr_fail(sc, "usage", NULL,
                        "prune needs to know how much" TSR_FIX "pass --sparsity 0.5, 50%% or 2:4");
    if (tsr_match(text, "#:#", pattern) && pattern[0] < pattern[1] &&
        pattern[1] <= TSR_LONGEST_GROUP)
        *s = (tsr_sparsity){(double)pattern[0] / (double)pattern[1], pattern[0], pattern[1]};
    else if (!tsr_parse_share(text, &s->share))
        s->share = 0;
    return (s->share > 0 && s->share < 1) ||
           tsr_fail(sc, "usage", NULL,
                    "--sparsity needs a share between 0 and 1, or N zeros in every M weights up to "
                    "%d, not '%s'" TSR_FIX "pass 0.5, 50%% or 2:4, say",
                    TSR_LONGEST_GROUP, text);
}

static bool take_options(tsr_scope *sc, const tsr_prune_options *o, tsr_compress_spec *cut)
{
    cut->solver = o->method ? tsr_sparse_solver_named(o->method) : &tsr_admm_by_output;
    return parse_sparsity(sc, o->sparsity, &cut->sparsity) &&
           (cut->solver || tsr_fail(sc, "usage", NULL,
                                    "prune has no method '%s'" TSR_FIX
                                    "choose magnitude, wanda, sparsegpt, admm or admm-rows",
                                    o->method));
}

/* ---- Which matrices ------------------------------------------------------------------------- */

static bool matches(tsr_scope *sc, const char *pattern, const char *name)
{
    if (!strpbrk(pattern, "*?["))
        return strstr(name, pattern);
    return fnmatch(pattern, name, 0) == 0 ||
           fnmatch(tsr_format(sc, "%s.weight", pattern), name, 0) == 0;
}

/* Sets the flag of every matrix that a pattern matches. Commas part patterns too. */
static bool flag_matches(tsr_scope *sc, tsr_compress_job *c, const char *option,
                         const char *const *patterns, const tsr_table *matrices, bool *flags,
                         bool value)
{
    for (; patterns && *patterns; patterns++) {
        tsr_compress_job_note(sc, c, option, *patterns);
        char *rest = tsr_format(sc, "%s", *patterns);
        for (const char *pattern; (pattern = strsep(&rest, ","));) {
            bool used = false;
            for (size_t i = 0; *pattern && i < matrices->count; i++) {
                if (matches(sc, pattern, matrices->at[i].name)) {
                    used = true;
                    flags[i] = value;
                }
            }
            if (!used)
                return tsr_fail(
                    sc, "usage", c->model->path,
                    "%s '%s' matches no matrix in the blocks, whose names are like %s" TSR_FIX
                    "give a part of a name, or all of it with wildcards",
                    option, pattern, matrices->at[0].name);
        }
    }
    return true;
}

static bool choose_matrices(tsr_scope *sc, tsr_compress_job *c, const tsr_prune_options *o)
{
    tsr_table matrices = {0};
    TSR_EACH(const tsr_entry, entry, &c->model->tensors)
        if (tsr_is_block_matrix(tsr_model_identify(c->model, entry->name)))
            tsr_table_add(sc, &matrices, entry->name, entry->tensor);
    bool *chosen = TSR_ARRAY(sc, bool, matrices.count);
    memset(chosen, !o->include || !*o->include, matrices.count);
    if (matrices.count && !(flag_matches(sc, c, "--include", o->include, &matrices, chosen, true) &&
                            flag_matches(sc, c, "--exclude", o->exclude, &matrices, chosen, false)))
        return false;
    for (size_t i = 0; i < matrices.count; i++)
        if (chosen[i])
            tsr_table_add(sc, &c->spec.only, matrices.at[i].name, matrices.at[i].tensor);
    return c->spec.only.count || tsr_fail(sc, "usage", c->model->path,
                                          "no matrix is left to prune" TSR_FIX "exclude less");
}

/* 2:4 is also 1:4, and 4:8. `pattern` may be NULL. */
static bool pattern_suffices(const char *pattern, tsr_sparsity wanted)
{
    uint64_t has[2];
    return pattern && tsr_match(pattern, "#:#", has) &&
           wanted.group / has[1] * has[0] >= wanted.zeros && wanted.group % has[1] == 0;
}

static bool warn_if_sparse_enough(tsr_scope *sc, const tsr_compress_job *c, const char *wanted)
{
    const tsr_zeros *counts = tsr_zeros_count(sc, c->model, false);
    if (!counts)
        return false;
    tsr_zeros all = tsr_zeros_in_blocks(c->model, counts, &c->spec.only);
    double share = (double)all.zeros / (double)all.elements;
    if (c->spec.sparsity.group ? pattern_suffices(tsr_zeros_pattern(sc, all), c->spec.sparsity)
                               : share >= c->spec.sparsity.share)
        tsr_warn(sc, "no-change", c->model->path,
                 "%.1f%% of these weights are zeros already; they stay and count, so --sparsity %s "
                 "adds few or none" TSR_FIX "ask for the sparsity that the result should have",
                 100 * share, wanted);
    return true;
}

/* ---- The result ----------------------------------------------------------------------------- */

static tsr_model *update_of(tsr_scope *sc, const tsr_compress_job *c, const tsr_model *model)
{
    tsr_model *update = tsr_model_new(sc, model->path);
    update->layout = model->layout;
    tsr_model_add_inputs(sc, update, c->model);
    TSR_EACH(const tsr_entry, entry, &model->tensors) {
        const tsr_tensor *old = tsr_table_get(&c->model->tensors, entry->name);
        if (entry->tensor != old || tsr_table_get(&c->spec.only, entry->name))
            tsr_table_add(sc, &update->tensors, entry->name,
                          tsr_tensor_dequantize(sc, entry->tensor, old->dtype, entry->name));
    }
    return update;
}

static bool count_zeros(tsr_scope *sc, const tsr_compress_job *c, const tsr_model *model)
{
    const tsr_zeros *counts = tsr_zeros_count(sc, model, false);
    if (!counts)
        return false;
    tsr_zeros all = tsr_zeros_in_blocks(model, counts, NULL);
    tsr_json_set_count(sc, c->result, "pruned", c->spec.only.count);
    tsr_json_set_count(sc, c->result, "zeros", all.zeros);
    tsr_json_set(sc, c->result, "sparsity", tsr_zeros_share(sc, all));
    tsr_json_set_text(sc, c->result, "sparsity_pattern", tsr_zeros_pattern(sc, all));
    tsr_explain_zeros(sc, model, tsr_json_get_real(c->result, "sparsity", 0),
                      tsr_zeros_pattern(sc, all));
    return true;
}

/* ---- The job -------------------------------------------------------------------------------- */

static bool precheck_update(tsr_scope *sc, const tsr_compress_job *c, const char *path)
{
    tsr_write_options plain = {
        .layout = tsr_plain_torch.name, .force = c->write.force, .dry_run = c->write.dry_run};
    return !path || tsr_save_precheck(sc, c->source, path, &plain);
}

static bool check_headers(tsr_scope *sc, const tsr_compress_job *c, tsr_model *model,
                          const void *options)
{
    (void)c;
    return tsr_model_is_runnable(sc, model) &&
           choose_matrices(sc, &(tsr_compress_job){.model = model}, options);
}

static bool prune_model(tsr_scope *sc, tsr_compress_job *c, const tsr_prune_options *o,
                        tsr_json *report)
{
    c->heals = !o->method;
    c->recovery.only_cut_matrices =
        o->save_update || (o->include && *o->include) || (o->exclude && *o->exclude);
    c->may_guard_cheaply = !o->method || tsr_equal(o->method, tsr_admm_by_output.name);
    if (!tsr_compress_job_open(sc, c, true))
        return false;
    tsr_compress_job_note(sc, c, "--sparsity", o->sparsity);
    tsr_compress_job_note(sc, c, "--method", c->spec.solver->name);
    tsr_json_set_text(sc, c->result, "method", c->spec.solver->name);
    if (!choose_matrices(sc, c, o))
        return false;
    if (o->save_update &&
        !tsr_compress_job_preflight_update(sc, c, update_of(sc, c, c->model), o->save_update))
        return false;
    if (!tsr_compress_job_preflight(sc, c, tsr_model_copy(sc, c->model), report) ||
        !tsr_compress_job_begin(sc, c, (tsr_workload){0}, report))
        return false;
    if (c->write.dry_run)
        return true;

    if (!warn_if_sparse_enough(sc, c, o->sparsity))
        return false;
    tsr_model *model = tsr_compress_job_make(sc, c);
    return model && count_zeros(sc, c, model) &&
           tsr_compress_job_save(sc, c, model, o->save_update ? update_of(sc, c, model) : NULL,
                                 report);
}

static tsr_status prune(tsr_scope *sc, void *arg, tsr_json *report)
{
    const arguments *a = arg;
    tsr_prune_options o;
    tsr_compress_job c = {.name = "prune", .source = a->source, .destination = a->destination};
    if (!TSR_TAKE(sc, &o, a->options) || !take_options(sc, &o, &c.spec) ||
        !tsr_compress_job_take(sc, &c, a->read, a->write, o.calibration) ||
        !precheck_update(sc, &c, o.save_update) ||
        !tsr_compress_job_fetch(sc, &c, check_headers, &o))
        return TSR_FAILED;
    return tsr_compress_job_end(sc, &c, prune_model(sc, &c, &o, report));
}

tsr_status tsr_prune(tsr_context *context, const char *source, const char *destination,
                     const tsr_read_options *read, const tsr_write_options *write,
                     const tsr_prune_options *options)
{
    return tsr_job_run(context, prune, &(arguments){source, destination, read, write, options});
}
