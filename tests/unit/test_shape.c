/* The work of choosing a shape for a budget, counted in tensor names that are parsed. The linker
 * sends those calls here. */
#include "compress/width/shape.h"
#include "layout/open.h"
#include "tiny_model.h"

static size_t names_parsed;

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl*) */
__typeof__(tsr_model_identify) __real_tsr_model_identify, __wrap_tsr_model_identify;

tsr_tensor_id __wrap_tsr_model_identify(const tsr_model *model, const char *name)
{
    names_parsed++;
    return __real_tsr_model_identify(model, name);
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl*) */

/* The tiny model, with its one block repeated. */
static const tsr_model *deep_model(tsr_scope *sc, size_t layers)
{
    tsr_model *model = tsr_model_open(sc, write_tiny_model(sc, 0), &(tsr_read_options){0});
    assert_non_null(model);
    for (size_t t = 0; t < TINY_TENSORS; t++) {
        const char *rest = tsr_after(tiny_tensors[t].name, "model.layers.0.");
        for (size_t layer = 1; rest && layer < layers; layer++)
            tsr_table_add(sc, &model->tensors, tsr_format(sc, "model.layers.%zu.%s", layer, rest),
                          tsr_table_get(&model->tensors, tiny_tensors[t].name));
    }
    model->dims.layers = layers;
    return model;
}

static size_t work_of_choosing(tsr_scope *sc, size_t layers)
{
    const tsr_model *model = deep_model(sc, layers);
    tsr_shape_budget budget = {
        .parameters = tsr_model_parameters(sc, model) / 2, .ranks = 1, .group_size = 1};
    names_parsed = 0;
    assert_true(tsr_shape_choose(sc, model, budget, NULL, false, &(tsr_dims){0}, &(size_t){0}));
    return names_parsed;
}

static void the_work_is_linear_in_the_blocks(tsr_scope *sc)
{
    size_t few = work_of_choosing(sc, 20), many = work_of_choosing(sc, 200);
    assert_in_range(many, 5 * few, 11 * few);
}

int main(void)
{
    const struct CMUnitTest tests[] = {SCOPED(the_work_is_linear_in_the_blocks)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
