/* Writes the gradients of a model's mean loss, for test_gradients.py to check.
 *
 *     gradients SOURCE REQUEST OUT
 *
 * REQUEST is a JSON object: `tokens`, in whole windows of `length`, which go two at a time; and
 * perhaps a `teacher` and a whole `hidden_weight`, a `group` for all matrices, and `spare` bytes of
 * memory. OUT gets a line with each tensor's name and size, and then its floats. The loss is
 * printed. */
#include <stdio.h>

#include "base/context.h"
#include "layout/open.h"
#include "training_driver.h"

static const tsr_tuning *tunings_for(tsr_scope *sc, const tsr_model *model, size_t group)
{
    tsr_tuning *tunings = TSR_ARRAY(sc, tsr_tuning, model->tensors.count);
    for (size_t i = 0; i < model->tensors.count; i++)
        tunings[i] =
            (tsr_tuning){1, .group = model->tensors.at[i].tensor->shape.rank > 1 ? group : 0};
    return tunings;
}

static bool allocate(tsr_scope *sc, tsr_trainer *t, uint64_t spare)
{
    tsr_resources resources = {.backend = tsr_backend_open(sc, &(tsr_engine_options){0})};
    tsr_footprint needed = tsr_footprint_of(sc, resources, tsr_trainer_allocate, t);
    tsr_placement placement;
    needed.optional_bytes = 0;
    if (!tsr_footprint_place(sc, resources, needed, &placement))
        return false;
    resources.memory_bytes = placement.host_bytes + spare;
    return tsr_allocate_all(sc, resources, tsr_trainer_allocate, t) && tsr_trainer_start(t);
}

static bool write_gradients(tsr_scope *sc, void *arg)
{
    char **argv = arg;
    const tsr_read_options read = {0};
    const tsr_model *model = tsr_model_open(sc, argv[1], &read);
    const tsr_json *request = tsr_json_load(sc, argv[2], json_type_object);
    if (!model || !request)
        return false;
    const char *teacher = tsr_json_get_text(request, "teacher");
    tsr_sequences windows = windows_of(sc, request);
    tsr_trainer_plan plan = {
        model,
        .tunings = tunings_for(sc, model, tsr_json_get_count(request, "group", 0)),
        .teacher = teacher ? tsr_model_open(sc, teacher, &read) : NULL,
        .length = windows.length,
        .hidden_weight = (float)tsr_json_get_count(request, "hidden_weight", 0),
        .windows = 2};
    tsr_trainer *t = tsr_trainer_new(sc, &plan);
    if (!t || !allocate(sc, t, tsr_json_get_count(request, "spare", 1 << 30)))
        return false;

    tsr_losses sums = {0};
    double predictions = (double)(windows.count * (windows.length - 1));
    for (size_t first = 0; first < windows.count; first += plan.windows)
        if (!tsr_trainer_forward(t, tsr_sequences_part(windows, first, plan.windows), NULL,
                                 &sums) ||
            !tsr_trainer_backward(t, (float)(1 / predictions)))
            return false;
    printf("%.9g\n", (teacher ? sums.divergence : sums.loss) / predictions);
    return write_all(sc, tsr_trainer_masters(t), argv[3]);
}

int main(int argc, char **argv)
{
    return argc == 4 ? run_driver(write_gradients, argv) : 2;
}
