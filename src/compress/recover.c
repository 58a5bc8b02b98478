/* The settings of a recovery, none of which the user gives. docs/recovery.md has their evidence. */
#include "compress/recover.h"

#include <math.h>

#include "base/checked.h"
#include "base/team.h"

/* A tensor's rate is a share of its root mean square. The share is this over the hidden size, times
 * the square root of the divergence, with which the way back grows. */
#define RATE 0.6
#define GREATEST_DIVERGENCE 2.0

/* Of the loss on hidden states. A new hidden size has another basis, and goes without. */
#define HIDDEN_WEIGHT 8.0F

/* Adam moves a token's embedding as far for one sighting as for many, so a run must be long enough
 * to see most tokens. */
enum { TOKENS_PER_TABLE_ROW = 32 };

/* ---- What is trained ------------------------------------------------------------------------ */

/* The inputs that share a scale in floats; 0 for a tensor that has no codes. */
static size_t group_of(tsr_scope *sc, tsr_recovery_start start, const tsr_entry *entry)
{
    const tsr_quant_type *type = &tsr_type_plan_get(&start.spec->types, entry->name)->type;
    if (!tsr_quant_type_has_codes(type))
        return 0;
    tsr_shape shape = entry->tensor->shape;
    tsr_weight_ref ref = {.id = tsr_model_identify(start.model, entry->name)};
    size_t axis = shape.rank - (tsr_is_transposed(ref.id) ? 2 : 1);
    return tsr_codec_of(sc, type, shape.dims[axis]).block;
}

static bool is_trained(const tsr_recovery *r, tsr_recovery_start start, const tsr_entry *entry)
{
    const tsr_table *only = &start.spec->only;
    tsr_tensor_id id = tsr_model_identify(start.model, entry->name);
    bool is_spared = only->count && !tsr_table_get(only, entry->name);
    if (is_spared && (r->only_cut_matrices || tsr_is_block_matrix(id)))
        return false;
    return id.in_block || entry->tensor->shape.rank == 1 ||
           r->likely_tokens >= TOKENS_PER_TABLE_ROW * start.model->dims.vocab;
}

static const tsr_tuning *tunings_of(tsr_scope *sc, const tsr_recovery *r, tsr_recovery_start start)
{
    const tsr_table *tensors = &start.model->tensors;
    tsr_tuning *tunings = TSR_ARRAY(sc, tsr_tuning, tensors->count);
    for (size_t i = 0; i < tensors->count; i++) {
        size_t group = group_of(sc, start, &tensors->at[i]);
        tunings[i] = (tsr_tuning){group || is_trained(r, start, &tensors->at[i]) ? 1 : 0,
                                  .keeps_zeros = true, .group = group};
    }
    return tunings;
}

/* ---- How ------------------------------------------------------------------------------------ */

/* A short run needs many steps more than it needs exact ones, so both grow with the square root of
 * the tokens. */
static size_t batch_windows(tsr_scope *sc, double tokens, size_t length)
{
    return tsr_max(tsr_team_size(sc), (size_t)lround(sqrt(2 * tokens) / (double)length));
}

tsr_training tsr_recovery_training(tsr_scope *sc, const tsr_recovery *r, tsr_recovery_start start,
                                   const tsr_calibration *calibration)
{
    size_t length = calibration->windows.length;
    double tokens = (double)r->likely_tokens,
           damage = sqrt(fmax(0, fmin(start.divergence, GREATEST_DIVERGENCE)));
    size_t windows = batch_windows(sc, tokens, length);
    tsr_domains text = r->text;
    text.substitution = tsr_substitution_for(r->likely_tokens, start.model->dims.vocab);
    return (tsr_training){.trainer = {start.model, start.spec->dropped, tunings_of(sc, r, start),
                                      start.teacher, start.spec->hidden ? 0 : HIDDEN_WEIGHT,
                                      .length = length},
                          .optimizer = {.rate = RATE * damage / (double)start.model->dims.hidden,
                                        .is_relative = true,
                                        .beta1 = 0.9,
                                        .beta2 = 0.99,
                                        .epsilon = 1e-12,
                                        .warmup_steps = 2,
                                        .warmup_share = 0.03,
                                        .decay = TSR_DECAY_LINEAR},
                          .domains = text,
                          .batch_windows = windows,
                          .steps = tsr_ceil_div(r->tokens, windows * length),
                          .seconds = r->seconds,
                          .resources = calibration->resources};
}

tsr_model *tsr_recover(tsr_scope *sc, const tsr_recovery *r, tsr_recovery_start start,
                       const tsr_calibration *calibration, tsr_history *history)
{
    tsr_training job = tsr_recovery_training(sc, r, start, calibration);
    tsr_trained trained;
    if (!tsr_train_as_step(sc, &job, calibration->work, "recovering", &trained))
        return NULL;
    *history = trained.history;
    TSR_EACH(tsr_entry, entry, &trained.model->tensors) {
        const tsr_quant_type *type = &tsr_type_plan_get(&start.spec->types, entry->name)->type;
        const tsr_tensor *factors = tsr_table_get(&trained.tensors, entry->name);
        if (factors && tsr_quant_type_has_codes(type))
            entry->tensor = tsr_weight_rescaled(sc, type, trained.model, entry, factors);
    }
    return trained.model;
}
