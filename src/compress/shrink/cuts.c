/* Listing the sizes that each kind of cut may have, and trying two of them. */
#include "compress/shrink/cuts.h"

#include <math.h>

#include "base/checked.h"
#include "base/context.h"
#include "compress/trial.h"
#include "quant/scheme.h"

enum { LEAST_KEPT = 4 }; /* one part in so many */
enum { MOST_WIDTHS = 24, MOST_EXPERT_COUNTS = 16 };
enum { CALIBRATED_TOKENS = 4096, JUDGED_TOKENS = 1024 };

#define LARGE_SHARE 0.25 /* of a kind, that the larger trial takes */

/* A divergence goes as a power of the share that is cut. */
#define LEAST_GROWTH 1.0
#define USUAL_GROWTH 1.5
#define MOST_GROWTH 3.0

/* ---- The options ---------------------------------------------------------------------------- */

static double share_of(const tsr_cuts *cuts, tsr_cut_kind kind, size_t index)
{
    const tsr_cut_option *options = cuts->options[kind].at;
    return index ? 1 - (double)options[index].size / (double)options->size : 0;
}

static void add_option(tsr_scope *sc, tsr_cuts *cuts, tsr_cut_kind kind, uint64_t size,
                       const bool *dropped)
{
    size_t index = cuts->options[kind].count;
    TSR_PUSH(sc, &cuts->options[kind], (tsr_cut_option){size, .dropped = dropped});
    cuts->options[kind].at[index].divergence = pow(share_of(cuts, kind, index), USUAL_GROWTH);
}

static void list_layers(tsr_scope *sc, tsr_cuts *cuts)
{
    uint64_t whole = cuts->model->dims.layers;
    add_option(sc, cuts, TSR_CUT_LAYERS, whole, NULL);
    for (size_t count = 1; (whole - count) * LEAST_KEPT >= whole; count++) {
        tsr_drop_choice choice = {.count = count, .periodic = cuts->cache.periodic};
        if (tsr_drop_is_possible(sc, cuts->model, &choice))
            add_option(sc, cuts, TSR_CUT_LAYERS, whole - count,
                       tsr_drop_last(sc, cuts->model, &choice));
    }
}

/* Whole blocks of the best types, if the model has several; or else of the smallest. */
static void list_widths(tsr_scope *sc, tsr_cuts *cuts, tsr_cut_rules rules)
{
    uint64_t whole = tsr_ffn_width(cuts->model->dims),
             step = whole % rules.block == 0 && whole > rules.block ? rules.block
                                                                    : TSR_LEAST_USUAL_GROUP_SIZE;
    while (whole / step > MOST_WIDTHS)
        step *= 2;
    add_option(sc, cuts, TSR_CUT_FFN, whole, NULL);
    for (uint64_t width = (whole - 1) / step * step;
         !rules.keeps_width && width * LEAST_KEPT >= whole; width -= step)
        add_option(sc, cuts, TSR_CUT_FFN, width, NULL);
}

static void list_experts(tsr_scope *sc, tsr_cuts *cuts)
{
    const tsr_router_spec *router = tsr_arch_router(tsr_arch_of(sc, cuts->model));
    uint64_t whole = cuts->model->dims.experts, last = whole;
    add_option(sc, cuts, TSR_CUT_EXPERTS, whole, NULL);
    for (uint64_t count = whole; router && count * LEAST_KEPT >= whole; count--) {
        if ((last - count) * MOST_EXPERT_COUNTS < whole || !tsr_experts_fit(router, count))
            continue;
        add_option(sc, cuts, TSR_CUT_EXPERTS, count, NULL);
        last = count;
    }
}

tsr_cuts tsr_cuts_of(tsr_scope *sc, const tsr_model *model, tsr_cut_rules rules)
{
    tsr_cuts cuts = {model, .cache.periodic = rules.periodic};
    list_layers(sc, &cuts);
    list_widths(sc, &cuts, rules);
    list_experts(sc, &cuts);
    return cuts;
}

void tsr_cuts_rule_out(tsr_cuts *cuts, tsr_cut_kind kind, size_t index)
{
    tsr_cut_option *option = &cuts->options[kind].at[index];
    memmove(option, option + 1, (--cuts->options[kind].count - index) * sizeof *option);
}

tsr_cut_choice tsr_cuts_deepest(const tsr_cuts *cuts)
{
    tsr_cut_choice choice;
    for (tsr_cut_kind kind = 0; kind < TSR_CUT_KINDS; kind++)
        choice.of[kind] = cuts->options[kind].count - 1;
    return choice;
}

tsr_cut_shape tsr_cuts_shape(const tsr_cuts *cuts, tsr_cut_choice choice)
{
    const tsr_cut_option *layers = &cuts->options[TSR_CUT_LAYERS].at[choice.of[TSR_CUT_LAYERS]];
    tsr_cut_shape shape = {cuts->model->dims, layers->dropped};
    shape.dims.layers = layers->size;
    *tsr_ffn_of(&shape.dims) = cuts->options[TSR_CUT_FFN].at[choice.of[TSR_CUT_FFN]].size;
    shape.dims.experts = cuts->options[TSR_CUT_EXPERTS].at[choice.of[TSR_CUT_EXPERTS]].size;
    return shape;
}

tsr_compress_spec tsr_cuts_spec(tsr_scope *sc, const tsr_cuts *cuts, tsr_cut_choice choice)
{
    tsr_cut_shape shape = tsr_cuts_shape(cuts, choice);
    tsr_compress_spec spec = tsr_spec_of_widths(cuts->model, &shape.dims);
    spec.dropped = shape.dropped;
    if (spec.experts.count && cuts->cache.scores.experts)
        spec.experts = tsr_experts_choose(sc, cuts->model, cuts->cache.scores.experts,
                                          TSR_BY_CONTRIBUTION, spec.experts.count);
    return spec;
}

/* ---- Measuring ------------------------------------------------------------------------------ */

static size_t few_of(tsr_sequences windows, size_t tokens)
{
    return tsr_min(windows.count, tsr_ceil_div(tokens, windows.length));
}

/* Blocks' scores settle in a few windows. Each expert sees only a share of them. */
static size_t scored_windows(const tsr_model *model, tsr_sequences calibration)
{
    return model->dims.experts ? calibration.count : few_of(calibration, CALIBRATED_TOKENS);
}

double tsr_cuts_measuring_passes(const tsr_model *model, tsr_sequences calibration)
{
    enum { TRIALS = 2, MODELS = 2 };
    size_t kinds = model->dims.experts ? TSR_CUT_KINDS : TSR_CUT_EXPERTS,
           windows = scored_windows(model, calibration) +
                     TRIALS * (few_of(calibration, CALIBRATED_TOKENS) +
                               kinds * MODELS * few_of(calibration, JUDGED_TOKENS));
    return (double)windows / (double)calibration.count;
}

static bool score(tsr_scope *sc, tsr_cuts *cuts, const tsr_calibration *calibration)
{
    tsr_calibration few = *calibration;
    few.windows = tsr_sequences_part(few.windows, 0, scored_windows(cuts->model, few.windows));
    if (!(cuts->model->dims.experts
              ? tsr_scores_measure_with_experts(sc, cuts->model, &few, false, &cuts->cache.scores)
              : tsr_scores_measure(sc, cuts->model, &few, NULL, 0, &cuts->cache.scores)))
        return false;
    tsr_scope *muted = tsr_scope_muted(sc); /* few of these will ever be made */
    TSR_EACH(tsr_cut_option, option, &cuts->options[TSR_CUT_LAYERS]) {
        tsr_drop_choice choice = {.count = cuts->model->dims.layers - option->size,
                                  .scores = &cuts->cache.scores,
                                  .periodic = cuts->cache.periodic};
        if (choice.count)
            option->dropped = tsr_drop_choose(muted, cuts->model, &few, &choice);
    }
    return true;
}

typedef struct {
    tsr_scope *sc;
    tsr_cuts *cuts;
    const tsr_calibration *calibration;
    tsr_sequences judged;
} prober;

static bool try_option(const prober *p, tsr_cut_kind kind, size_t index, double *divergence)
{
    static const char *const names[] = {"layers", "ffn", "experts"};
    tsr_cut_choice choice = {0};
    choice.of[kind] = index;
    tsr_compress_spec spec = tsr_cuts_spec(p->sc, p->cuts, choice);
    tsr_cut_trial trial = {
        tsr_format(p->sc, "trying-%s-%" PRIu64, names[kind], p->cuts->options[kind].at[index].size),
        few_of(p->calibration->windows, CALIBRATED_TOKENS),
        p->cuts->model,
        p->cuts->model,
        &spec,
        .judged = p->judged};
    if (!tsr_cut_trial_run(p->sc, p->calibration, trial, divergence))
        return false;
    TSR_PUSH(p->sc, &p->cuts->cache.trials,
             (tsr_shape_trial){tsr_cuts_shape(p->cuts, choice).dims, *divergence});
    *divergence = fmax(fmin(*divergence, 1e3), 1e-9); /* in this order, a NaN is the worst */
    return true;
}

static bool measure_kind(const prober *p, tsr_cut_kind kind)
{
    const tsr_cuts *cuts = p->cuts;
    size_t count = cuts->options[kind].count, large = tsr_min(2, count - 1);
    while (large + 1 < count && share_of(cuts, kind, large) < LARGE_SHARE)
        large++;
    double least, most, growth = USUAL_GROWTH;
    if (!try_option(p, kind, 1, &least) || (large > 1 && !try_option(p, kind, large, &most)))
        return false;
    if (large > 1)
        growth = log(most / least) / log(share_of(cuts, kind, large) / share_of(cuts, kind, 1));
    for (size_t i = 1; i < count; i++) {
        double share = share_of(cuts, kind, i), *divergence = &cuts->options[kind].at[i].divergence;
        /* Past the trials it grows no slower than the share, and cutting all leaves no model. */
        *divergence = i <= large ? least * pow(share / share_of(cuts, kind, 1), fmax(growth, 0))
                                 : cuts->options[kind].at[large].divergence *
                                       pow(share / share_of(cuts, kind, large),
                                           fmin(fmax(growth, LEAST_GROWTH), MOST_GROWTH)) *
                                       sqrt((1 - share_of(cuts, kind, large)) / (1 - share));
    }
    return true;
}

bool tsr_cuts_measure(tsr_scope *sc, tsr_cuts *cuts, const tsr_calibration *calibration,
                      tsr_sequences judged)
{
    prober p = {sc, cuts, calibration,
                tsr_sequences_part(judged, 0, few_of(judged, JUDGED_TOKENS))};
    if (!score(sc, cuts, calibration))
        return false;
    for (tsr_cut_kind kind = 0; kind < TSR_CUT_KINDS; kind++)
        if (cuts->options[kind].count > 1 && !measure_kind(&p, kind))
            return false;
    return true;
}
