/* The two recipes for learning masks, and what is made of the result. docs/learning-masks.md has
 * the evidence for Tonsor's own. */
#include "compress/width/learn_masks.h"

#include <math.h>
#include <string.h>

#include "base/checked.h"
#include "base/context.h"
#include "base/team.h"
#include "compress/width/fold_gates.h"
#include "compress/width/shape.h"
#include "model/config.h"

double tsr_mask_learning_share(bool is_published)
{
    return is_published ? 1 : 0.3;
}

/* ---- LLM-Shearing's recipe ------------------------------------------------------------------ */

/* The multipliers and the logits move by about their rate in each step, whatever the batch. So a
 * shorter run keeps the number of steps as far as it can, and has smaller batches. */
enum { PUBLISHED_STEPS = 3200, PUBLISHED_BATCH_TOKENS = 32 * 4096 };
enum { FIRST_STEPS = 10 }; /* of warm-up, before a run that is set by time knows its length */

static tsr_training as_published(tsr_scope *sc, const tsr_mask_learning *l, const tsr_model *model,
                                 const tsr_calibration *calibration)
{
    size_t length = calibration->windows.length;
    uint64_t batch = tsr_min(l->likely_tokens / PUBLISHED_STEPS, PUBLISHED_BATCH_TOKENS);
    size_t windows = l->batch_windows ? l->batch_windows
                                      : tsr_max(tsr_team_size(sc), (batch + length / 2) / length);
    uint64_t steps = tsr_ceil_div(l->likely_tokens, windows * length);
    tsr_training job = {.trainer = {model,
                                    .tunings = tsr_tunings_keeping_zeros(sc, model, &l->sparse),
                                    .length = length},
                        .optimizer = {.rate = l->rate,
                                      .beta1 = 0.9,
                                      .beta2 = 0.95,
                                      .epsilon = 1e-8,
                                      .clip = 1,
                                      .warmup_steps = l->tokens ? 0 : FIRST_STEPS,
                                      .warmup_share = 0.1,
                                      .decay = TSR_DECAY_COSINE,
                                      .final_share = 0.1},
                        .domains = l->text,
                        .batch_windows = windows,
                        .steps = l->tokens ? steps : 0,
                        .seconds = l->seconds,
                        .resources = calibration->resources};
    job.domains.interval = l->evaluation_interval;
    return job;
}

/* Short of the target, units go that are still used. Past it, some that stay are all but closed. */
static void warn_unless_converged(tsr_scope *sc, const tsr_l0 *l0)
{
    const double tolerance = 0.05;
    TSR_EACH(const tsr_l0_mask, mask, &l0->masks)
        if (fabs(tsr_l0_sparsity(mask) - tsr_l0_target_sparsity(mask)) > tolerance)
            tsr_warn(sc, "not-converged", NULL,
                     "the %s mask has come to a sparsity of %.0f%% and not the target's %.0f%%, so "
                     "the model that is cut to the target is not the one that was trained" TSR_FIX
                     "give it more steps: more --tokens, or fewer --batch-tokens",
                     mask->name, 100 * tsr_l0_sparsity(mask), 100 * tsr_l0_target_sparsity(mask));
}

/* ---- Tonsor's own --------------------------------------------------------------------------- */

static tsr_training by_distilling(tsr_scope *sc, const tsr_mask_learning *l, const tsr_model *model,
                                  const tsr_mask_start *start, const tsr_calibration *calibration)
{
    tsr_recovery recovery = {l->tokens, l->seconds, l->likely_tokens, .text = l->text};
    tsr_recovery_start whole = {model, start->teacher, &(tsr_compress_spec){0}, start->divergence};
    tsr_training job = tsr_recovery_training(sc, &recovery, whole, calibration);
    job.trainer.hidden_weight = 0; /* a closed gate moves the hidden states on purpose */
    job.optimizer.final_share = 1; /* since the recovery that follows lets the rate fall */
    return job;
}

/* Whether the earlier cut kept any of a run of an output projection's inputs. It chose none in the
 * blocks that it dropped. */
static bool keeps_any(const tsr_mask_start *start, tsr_role out_proj, size_t units, size_t index)
{
    const tsr_model *model = start->original;
    const bool *flags =
        start->kept.flags[tsr_kept_index(model, tsr_model_role(model, out_proj, index / units))];
    size_t run =
        tsr_dims_width(&model->dims, out_proj == TSR_DOWN ? TSR_AXIS_FFN : TSR_AXIS_Q) / units;
    return !flags || memchr(flags + index % units * run, true, run);
}

static bool was_kept(const tsr_mask_start *start, const tsr_l0_mask *mask, size_t index)
{
    const tsr_dims *d = &start->original->dims;
    switch (mask->kind) {
    case TSR_L0_LAYERS: return !start->spec->dropped[tsr_sublayer_index(index, TSR_ATTENTION)];
    case TSR_L0_HIDDEN: return index < mask->target;
    case TSR_L0_KV_HEADS: return keeps_any(start, TSR_ATTN_OUT, d->kv_heads, index);
    case TSR_L0_QUERIES: return keeps_any(start, TSR_ATTN_OUT, d->heads, index);
    default: return keeps_any(start, TSR_DOWN, d->ffn, index);
    }
}

/* The units that stayed start with a lead that training can overturn. The logits' rate lets them
 * wander as far in a short run as in a long one. */
static void start_from_choice(const tsr_training *job, uint64_t tokens, const tsr_mask_start *start)
{
    const float kept_logit = 2, other_logit = 0;
    uint64_t steps = tsr_ceil_div(tokens, job->batch_windows * job->trainer.length);
    tsr_l0 *l0 = job->masks;
    l0->rate = 8 / sqrt((double)steps);
    l0->warmup_share = 0.5;
    TSR_EACH(tsr_l0_mask, mask, &l0->masks)
        for (size_t i = 0; i < mask->rows * mask->width; i++)
            mask->logits[i] = was_kept(start, mask, i) ? kept_logit : other_logit;
    tsr_l0_make_exact(l0);
}

/* ---- Both ----------------------------------------------------------------------------------- */

static tsr_training training_of(tsr_scope *sc, const tsr_mask_learning *l, const tsr_model *model,
                                const tsr_mask_start *start, const tsr_calibration *calibration)
{
    tsr_training job = l->is_published ? as_published(sc, l, model, calibration)
                                       : by_distilling(sc, l, model, start, calibration);
    job.masks = tsr_l0_new(sc, &model->dims, &l->target, l->text.seed);
    return job;
}

/* A new hidden size unties the head, as in any shear. */
static tsr_model *untied_if_narrowed(tsr_scope *sc, const tsr_mask_learning *l,
                                     const tsr_model *model)
{
    tsr_model *copy = tsr_model_copy(sc, model);
    if (l->target.hidden < model->dims.hidden) {
        tsr_model_materialize_head(sc, copy);
        tsr_config_set(sc, copy, "tie_word_embeddings", tsr_json_bool(sc, false));
    }
    return copy;
}

tsr_training tsr_mask_training(tsr_scope *sc, const tsr_mask_learning *learning,
                               const tsr_mask_start *start, const tsr_calibration *calibration)
{
    return training_of(sc, learning, untied_if_narrowed(sc, learning, start->original), start,
                       calibration);
}

/* To those of another model's tensors or, without one, to f32. */
static tsr_model *with_dtypes(tsr_scope *sc, const tsr_model *model, const tsr_model *like)
{
    tsr_model *copy = tsr_model_copy(sc, model);
    TSR_EACH(tsr_entry, entry, &copy->tensors)
        if (tsr_dtype_is_wide_float(entry->tensor->dtype))
            entry->tensor = tsr_tensor_cast(
                sc, entry->tensor,
                like ? tsr_table_get(&like->tensors, entry->name)->dtype : TSR_F32, entry->name);
    return copy;
}

/* The open channels, in the original's basis. `basis` is the one that they were learned in, or NULL
 * for that same one. */
static const float *open_directions(tsr_scope *sc, const tsr_l0_mask *mask, const float *basis)
{
    size_t width = mask->width;
    float *directions = TSR_ARRAY(sc, float, width * mask->target), *row = directions;
    for (size_t i = 0; i < width; i++) {
        if (mask->factors[i] == 0)
            continue;
        if (basis)
            memcpy(row, basis + i * width, width * sizeof *row);
        else
            row[i] = 1;
        row += width;
    }
    return directions;
}

static tsr_compress_spec spec_of(tsr_scope *sc, const tsr_mask_learning *l, const tsr_model *model,
                                 const tsr_l0 *l0, const float *basis)
{
    tsr_compress_spec spec = tsr_spec_of_widths(model, &l->target);
    spec.dropped = tsr_gates_dropped(sc, &model->dims, l0->gates);
    spec.kept = tsr_gates_kept(sc, model, l0->gates);
    if (l0->of_kind[TSR_L0_HIDDEN]) {
        spec.hidden = l->target.hidden;
        spec.rotation.basis = open_directions(sc, l0->of_kind[TSR_L0_HIDDEN], basis);
    }
    return spec;
}

/* Tonsor's own recipe masks principal components, which the whole model is rotated onto first. The
 * weights stay in f32 until the masks are folded in, so that they are rounded once. */
bool tsr_learn_masks(tsr_scope *sc, const tsr_mask_learning *learning, const tsr_mask_start *start,
                     const tsr_calibration *calibration, tsr_learned_masks *learned)
{
    tsr_calibration own = *calibration;
    own.work = tsr_work_part(sc, calibration->work, "masks");
    const tsr_model *model = untied_if_narrowed(sc, learning, start->original);
    tsr_rotation wide = {.model = with_dtypes(sc, model, NULL)};
    if (!learning->is_published && start->spec->hidden &&
        !tsr_rotation_make(sc, wide.model, start->spec->rotation.basis, model->dims.hidden, &own,
                           &wide))
        return false;

    tsr_training job = training_of(sc, learning, wide.model, start, calibration);
    tsr_trained trained;
    if (!learning->is_published)
        start_from_choice(&job, learning->likely_tokens, start);
    if (!tsr_train_as_step(sc, &job, own.work, "learning", &trained))
        return false;
    *learned = (tsr_learned_masks){trained.history, job.masks, .text = job.domains};
    learned->text.at = tsr_clone(sc, job.domains.at, job.domains.count, sizeof *job.domains.at);
    if (!trained.history.steps)
        return true;

    if (learning->is_published && !trained.history.failed_step)
        warn_unless_converged(sc, job.masks);
    tsr_l0_settle(sc, job.masks, true);
    const tsr_model *folded =
        tsr_gates_fold(sc, trained.model, job.masks->gates, &learning->target);
    learned->model = folded ? with_dtypes(sc, folded, model) : NULL;
    learned->spec = spec_of(sc, learning, model, job.masks, wide.basis);
    return folded;
}
