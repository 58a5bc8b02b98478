/* Choosing how much to take from each of a model's sizes.
 *
 * Each kind of cut is made alone, small and on part of the calibration windows, and its KL
 * divergence measured on others. Damage is then taken to add up over kinds, and to grow as a power
 * of the share that is cut, and is estimated for every shape that transformers can load. */
#include "compress/width/shape.h"

#include <math.h>

#include "base/checked.h"
#include "base/context.h"
#include "compress/trial.h"
#include "quant/scheme.h"

enum { LAYERS, HEADS, FFN, HIDDEN, EXPERTS, KINDS };
enum { EVALUATED_TOKENS = 2048, COUNTS_OF_EXPERTS = 16 };
#define GROWTH 1.5
#define SLACK 0.03 /* how far below the budget a shape may fall */

size_t tsr_kinds_of_cut(const tsr_model *model)
{
    return model->dims.experts ? KINDS : EXPERTS;
}

tsr_compress_spec tsr_spec_of_widths(const tsr_model *model, const tsr_dims *target)
{
    tsr_dims before = model->dims, after = *target;
    return (tsr_compress_spec){
        .heads = after.heads < before.heads ? after.heads : 0,
        .kv_heads = after.kv_heads,
        .ffn = *tsr_ffn_of(&after) < *tsr_ffn_of(&before) ? *tsr_ffn_of(&after) : 0,
        .experts.count = after.experts < before.experts ? after.experts : 0};
}

static bool measure_scores(tsr_scope *keeper, const tsr_model *model, tsr_importance_cache *cache)
{
    if (cache->scores.block)
        return true;
    if (cache->may_cut_experts)
        return tsr_scores_measure_with_experts(keeper, model, cache->calibration,
                                               cache->expert_method == TSR_REAP, &cache->scores);
    return tsr_scores_measure(keeper, model, cache->calibration, NULL, 0, &cache->scores);
}

/* A trial's blocks need have no period, and its rotated model goes into a work of its own. */
static bool spec_for_shape(tsr_scope *sc, tsr_scope *keeper, const tsr_model *model,
                           const tsr_dims *target, tsr_importance_cache *cache,
                           const tsr_calibration *calibration, tsr_compress_spec *cut)
{
    *cut = tsr_spec_of_widths(model, target);
    if (target->layers < model->dims.layers) {
        tsr_drop_choice choice = {.count = model->dims.layers - target->layers,
                                  .scores = &cache->scores,
                                  .periodic = cache->periodic && !calibration->is_trial};
        if (!measure_scores(keeper, model, cache))
            return false;
        cut->dropped = tsr_drop_choose(sc, model, calibration, &choice);
    }
    if (cut->experts.count) {
        if (!measure_scores(keeper, model, cache))
            return false;
        cut->experts = tsr_experts_choose(sc, model, cache->scores.experts, cache->expert_method,
                                          target->experts);
    }
    if (target->hidden == model->dims.hidden)
        return true;
    if (!cache->pca_basis)
        cache->pca_basis = tsr_pca_basis(keeper, model, cache->calibration);
    cut->hidden = target->hidden;
    return cache->pca_basis && tsr_rotation_make(sc, model, cache->pca_basis, target->hidden,
                                                 calibration, &cut->rotation);
}

bool tsr_spec_for_shape(tsr_scope *sc, tsr_scope *keeper, const tsr_model *model,
                        const tsr_dims *target, tsr_importance_cache *cache, tsr_compress_spec *cut)
{
    return spec_for_shape(sc, keeper, model, target, cache, cache->calibration, cut);
}

typedef struct {
    const tsr_model *model;
    const tsr_router_spec *router; /* or NULL */
    tsr_param_count params;
    double budget;
    uint64_t grain;
    tsr_shape_budget rules;
    double sensitivities[KINDS]; /* the damage of cutting all of a kind; infinite if it is not to be
                                    cut */
} shape_search;

static uint64_t *size_of(tsr_dims *d, size_t kind)
{
    return kind == LAYERS   ? &d->layers
           : kind == HEADS  ? &d->heads
           : kind == FFN    ? tsr_ffn_of(d)
           : kind == HIDDEN ? &d->hidden
                            : &d->experts;
}

static double share_cut(const shape_search *m, tsr_dims d, size_t kind)
{
    tsr_dims whole = m->model->dims;
    return 1 - (double)*size_of(&d, kind) / (double)*size_of(&whole, kind);
}

/* The groups that rows of this width are quantised in: the output's, or else the smallest usual. */
static uint64_t group_size_for(const shape_search *m, uint64_t width)
{
    uint64_t size = width % m->rules.group_size ? TSR_LEAST_USUAL_GROUP_SIZE : m->rules.group_size;
    return width % size ? 1 : size;
}

/* Widths stay multiples of what kernels and quantisers like, as far as the model's own are. */
static uint64_t step_for(const shape_search *m, uint64_t width)
{
    uint64_t step = width % m->grain ? 1 : m->grain;
    while (step < 256 && width % (2 * step) == 0 && 2 * step * 16 <= width)
        step *= 2;
    uint64_t whole_groups = step;
    while (whole_groups % group_size_for(m, width))
        whole_groups += step;
    return whole_groups;
}

/* The next count down that is worth trying, or 0. */
static uint64_t fewer_experts(const shape_search *m, uint64_t count)
{
    uint64_t step = tsr_ceil_div(m->model->dims.experts, COUNTS_OF_EXPERTS);
    for (count -= tsr_min(count, step); m->router && count; count--)
        if (tsr_experts_fit(m->router, count))
            return count;
    return 0;
}

/* ---- Searching ------------------------------------------------------------------------------ */

static bool is_allowed(const shape_search *m, const tsr_dims *d)
{
    uint64_t ranks = m->rules.ranks,
             group_size = group_size_for(m, m->model->dims.heads * d->head_dim);
    return tsr_shape_is_loadable(m->model, d) && d->heads * d->head_dim % group_size == 0 &&
           (!m->rules.heads_fill_hidden || d->heads * d->head_dim == d->hidden) &&
           d->heads % ranks == 0 && (d->kv_heads % ranks == 0 || ranks % d->kv_heads == 0);
}

static double damage_of(const shape_search *m, tsr_dims d)
{
    double damage = 0;
    for (size_t kind = 0; kind < tsr_kinds_of_cut(m->model); kind++) {
        double share = share_cut(m, d, kind); /* and cutting all would leave no model at all */
        damage += share > 0 ? m->sensitivities[kind] * pow(share, GROWTH) / sqrt(1 - share) : 0;
    }
    return damage;
}

/* The MLP takes up whatever the budget has left. */
static void consider(const shape_search *m, tsr_dims d, tsr_dims *best, double *least)
{
    uint64_t *ffn = tsr_ffn_of(&d), whole = *ffn, step = step_for(m, whole);
    while (step % m->rules.ranks)
        step += step_for(m, whole);
    double full = tsr_param_count_for(&m->params, &d);
    *ffn = 0;
    double bare = tsr_param_count_for(&m->params, &d);
    if (m->budget <= bare || !is_allowed(m, &d))
        return;
    *ffn = full <= m->budget
               ? whole
               : (uint64_t)((double)whole * (m->budget - bare) / (full - bare)) / step * step;
    if (!*ffn)
        return;
    double damage = damage_of(m, d);
    if (tsr_param_count_for(&m->params, &d) < (1 - SLACK) * m->budget)
        damage += 1e6; /* only if nothing comes nearer */
    if (damage < *least) {
        *least = damage;
        *best = d;
    }
}

/* With fewer and fewer experts, until that alone would do more damage than the best so far. */
static void consider_experts(const shape_search *m, tsr_dims d, tsr_dims *best, double *least)
{
    while (damage_of(m, d) < *least) {
        consider(m, d, best, least);
        d.experts = fewer_experts(m, d.experts);
        if (!d.experts)
            break;
    }
}

/* Without scores, it is the last blocks that go. */
static bool search(tsr_scope *sc, shape_search *m, const tsr_scores *scores, tsr_dims *best)
{
    const tsr_dims *whole = &m->model->dims;
    double least = INFINITY;
    uint64_t step = step_for(m, whole->hidden), group = whole->heads / whole->kv_heads;
    const size_t *order = tsr_drop_order(sc, m->model, scores);
    const tsr_param_count *blocks = tsr_param_count_by_block(sc, m->model);
    for (tsr_dims d = *whole; d.layers; d.layers--) {
        tsr_drop_choice choice = {.count = whole->layers - d.layers, .periodic = m->rules.periodic};
        if (choice.count)
            tsr_param_count_remove(sc, &m->params, &blocks[order[choice.count - 1]]);
        if (!tsr_drop_is_possible(sc, m->model, &choice))
            continue;
        for (d.hidden = whole->hidden; d.hidden; d.hidden -= step)
            for (d.kv_heads = whole->kv_heads; d.kv_heads; d.kv_heads--)
                for (d.heads = d.kv_heads * group; d.heads; d.heads -= d.kv_heads)
                    consider_experts(m, d, best, &least);
    }
    return isfinite(least);
}

/* ---- Trials --------------------------------------------------------------------------------- */

static bool trial_experts(const shape_search *m, tsr_dims *d)
{
    uint64_t whole = d->experts;
    double halfway = (tsr_param_count_for(&m->params, d) + m->budget) / 2;
    while (fewer_experts(m, d->experts) && d->experts > whole * 2 / 3 &&
           tsr_param_count_for(&m->params, d) > halfway)
        d->experts = fewer_experts(m, d->experts);
    return d->experts < whole;
}

/* The shape that takes about half of what must go from one kind. False if the kind is of no use. */
static bool trial_shape(tsr_scope *sc, const shape_search *m, size_t kind, tsr_dims *d)
{
    *d = m->model->dims;
    if (kind == EXPERTS)
        return trial_experts(m, d);
    uint64_t *size = size_of(d, kind), whole = *size, unit = kind == HEADS ? d->kv_heads : 1;
    double full = tsr_param_count_for(&m->params, d), surplus = full - m->budget;
    if (whole == 1 || (kind == HEADS && tsr_heads_obstacle(m->model)) ||
        (kind == HIDDEN &&
         (m->rules.keeps_zeros || tsr_rotation_obstacle(sc, m->model) ||
          (tsr_model_is_tied(m->model) && (double)(d->vocab * d->hidden) > surplus / 2))))
        return false;
    bool by_kv_heads = kind == HEADS && d->heads / d->kv_heads < d->kv_heads;
    unit = by_kv_heads ? d->heads / d->kv_heads : unit;
    do {
        *size -= unit;
        d->kv_heads -= by_kv_heads;
    } while (*size > unit && *size > whole * 2 / 3 &&
             full - tsr_param_count_for(&m->params, d) < surplus / 2);
    return true;
}

typedef struct {
    tsr_scope *keeper;
    const tsr_model *model;
    const tsr_dims *shape;
    tsr_importance_cache *cache;
    bool heal;
} shape_trial;

static bool measure_shape(tsr_scope *sc, void *arg, const tsr_calibration *half, double *divergence)
{
    const shape_trial *t = arg;
    tsr_sequences all = t->cache->calibration->windows;
    tsr_compress_spec cut;
    tsr_cut_trial trial = {.model = t->model,
                           .base = t->model,
                           .spec = &cut,
                           .heals = t->heal,
                           .judged =
                               tsr_sequences_part(all, tsr_min(half->windows.count, all.count - 1),
                                                  tsr_ceil_div(EVALUATED_TOKENS, all.length))};
    return spec_for_shape(sc, t->keeper, t->model, t->shape, t->cache, half, &cut) &&
           tsr_cut_trial_measure(sc, &trial, half, divergence);
}

static bool find_divergence(shape_trial t, size_t kind, double *divergence)
{
    static const char *const names[KINDS] = {"trying-layers", "trying-heads", "trying-ffn",
                                             "trying-hidden", "trying-experts"};
    const tsr_calibration *calibration = t.cache->calibration;
    if (kind == LAYERS && !measure_scores(t.keeper, t.model, t.cache)) /* the search needs them */
        return false;
    tsr_trial trial = {names[kind], tsr_ceil_div(calibration->windows.count, 2), measure_shape, &t};
    return tsr_trial_run(t.keeper, calibration, trial, divergence, 1);
}

bool tsr_shape_choose(tsr_scope *sc, const tsr_model *model, tsr_shape_budget budget,
                      tsr_importance_cache *cache, bool heal, tsr_dims *target, size_t *trials)
{
    shape_search m = {model,
                      tsr_arch_router(tsr_arch_of(sc, model)),
                      tsr_param_count_of(sc, model, NULL),
                      (double)budget.parameters,
                      tsr_width_grain(model),
                      .rules = budget};
    *trials = 0;
    for (size_t kind = 0; kind < KINDS; kind++) {
        tsr_dims shape;
        double divergence = 1;
        m.sensitivities[kind] = INFINITY;
        if (!trial_shape(sc, &m, kind, &shape))
            continue;
        if (cache &&
            !find_divergence((shape_trial){sc, model, &shape, cache, heal}, kind, &divergence))
            return false;
        if (cache)
            TSR_PUSH(sc, &cache->trials, (tsr_shape_trial){shape, divergence});
        double share = share_cut(&m, shape, kind),
               damage = fmax(fmin(divergence, 1e3), 1e-9); /* in this order, a NaN is the worst */
        m.sensitivities[kind] = cache ? damage * sqrt(1 - share) / pow(share, GROWTH) : 1;
        ++*trials;
    }
    return search(sc, &m, cache && cache->scores.block ? &cache->scores : NULL, target) ||
           tsr_fail(sc, "impossible", model->path,
                    "no shape of this model has as few as %" PRIu64
                    " parameters; its embedding alone has %" PRIu64 TSR_FIX "keep more",
                    budget.parameters, model->dims.vocab * model->dims.hidden);
}
