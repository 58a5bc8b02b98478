/* The probes' one walk gives what evaluating each changed model by itself does. */
#include "tiny_model.h"

#include <math.h>

#include "compress/quantize/harm.h"
#include "compress/quantize/sensitivity.h"
#include "eval/evaluate.h"
#include "layout/open.h"
#include "model/config.h"

/* A probe has the first 64 tokens of each, which are those that evaluation predicts from. */
enum { WINDOWS = 4, LENGTH = 65, LAYERS = 3 };

static const tsr_tensor *noise_like(tsr_scope *sc, const tsr_tensor *t, uint64_t seed)
{
    float *values = TSR_ARRAY(sc, float, t->count);
    for (uint64_t i = 0; i < t->count; i++)
        values[i] = (float)(t->shape.rank == 1) +
                    (float)(tsr_hash(seed, &i, sizeof i) % 1000) / 1000 - 0.5F;
    return tsr_tensor_memory(sc, TSR_F32, t->shape, values);
}

static tsr_model *random_model(tsr_scope *sc, bool is_tied)
{
    const tsr_model *tiny = tsr_model_open(sc, write_tiny_model(sc, 0), &(tsr_read_options){0});
    tsr_model *model = tsr_model_copy(sc, tiny);
    tsr_config_set_count(sc, model, "num_hidden_layers", LAYERS);
    tsr_config_set(sc, model, "tie_word_embeddings", tsr_json_bool(sc, is_tied));
    model->tensors = (tsr_table){0};
    TSR_EACH(const tsr_entry, entry, &tiny->tensors) {
        tsr_tensor_id id = tsr_model_identify(tiny, entry->name);
        for (; id.layer < (id.in_block ? LAYERS : 1); id.layer++)
            if (!is_tied || id.spec->role != TSR_HEAD)
                tsr_model_put(sc, model, id, noise_like(sc, entry->tensor, model->tensors.count));
    }
    assert_true(tsr_model_check(sc, model));
    return model;
}

static tsr_calibration calibration_for(tsr_scope *sc, const tsr_model *model)
{
    uint32_t *tokens = TSR_ARRAY(sc, uint32_t, (size_t)WINDOWS * LENGTH);
    for (size_t i = 0; i < (size_t)WINDOWS * LENGTH; i++)
        tokens[i] = (uint32_t)(tsr_hash(1, &i, sizeof i) % model->dims.vocab);
    return (tsr_calibration){{tokens, WINDOWS, .length = LENGTH},
                             .resources.backend = tsr_backend_open(sc, &(tsr_engine_options){0})};
}

static double divergence_with(tsr_scope *sc, const tsr_model *model, const tsr_calibration *c,
                              const char *name, const tsr_tensor *t)
{
    tsr_model *changed = tsr_model_copy(sc, model);
    tsr_table_set(sc, &changed->tensors, name, t);
    tsr_eval_result result;
    assert_true(tsr_evaluate(sc, &(tsr_evaluation){changed, model, NULL, c->windows, c->resources},
                             &result));
    return result.divergence;
}

static void compare_with_evaluating(tsr_scope *sc, bool is_tied)
{
    tsr_model *model = random_model(sc, is_tied), *changed = tsr_model_copy(sc, model);
    TSR_EACH(tsr_entry, entry, &changed->tensors)
        if (entry->tensor->shape.rank == 2)
            entry->tensor =
                tsr_tensor_blend(sc, entry->tensor, noise_like(sc, entry->tensor, 99), 0.2F);
    tsr_calibration c = calibration_for(sc, model);
    tsr_matrix_groups groups = tsr_matrix_groups_of(sc, model);
    assert_int_equal(groups.count, 7 * LAYERS + 2 - is_tied);

    double *found = TSR_ARRAY(sc, double, groups.count);
    assert_true(tsr_sensitivities_measure(sc, model, changed, &groups, &c, found));
    for (size_t i = 0; i < groups.count; i++) {
        const char *name = groups.at[i].names.at[0];
        double wanted =
            divergence_with(sc, model, &c, name, tsr_table_get(&changed->tensors, name));
        assert_true(wanted > 1e-5 && fabs(found[i] / wanted - 1) < 1e-3);
    }
}

static void probes_agree_with_evaluating(tsr_scope *sc)
{
    compare_with_evaluating(sc, false);
}

static void a_tied_embedding_is_changed_at_both_ends(tsr_scope *sc)
{
    compare_with_evaluating(sc, true);
}

/* Of types that were not probed. Single matrices this small are too noisy to hold to it. */
static void harms_foretell_divergences(tsr_scope *sc)
{
    const tsr_model *model = random_model(sc, false);
    tsr_calibration c = calibration_for(sc, model);
    tsr_matrix_groups groups = tsr_matrix_groups_of(sc, model);
    tsr_type_plan plan = {0};
    const tsr_by_type *harms = tsr_harms_measure(sc, model, &plan, &groups, &c, false);
    static const tsr_dtype dtypes[] = {TSR_Q2_K, TSR_Q5_1, TSR_Q6_K};
    for (size_t t = 0; t < TSR_COUNT(dtypes); t++) {
        double log_ratio = 0;
        for (size_t i = 0; i < groups.count; i++) {
            const char *name = groups.at[i].names.at[0];
            const tsr_tensor *rounded = tsr_matrix_distorted(sc, model, &plan, name, dtypes[t]);
            log_ratio +=
                log(harms[i].of[dtypes[t]] / divergence_with(sc, model, &c, name, rounded));
        }
        assert_true(fabs(log_ratio / (double)groups.count) < log(1.3));
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {SCOPED(probes_agree_with_evaluating),
                                       SCOPED(a_tied_embedding_is_changed_at_both_ends),
                                       SCOPED(harms_foretell_divergences)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
