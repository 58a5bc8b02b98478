/* Learns masks, for test_masks.py to check.
 *
 *     masks SOURCE REQUEST OUT
 *
 * REQUEST is a JSON object: `tokens`, in whole windows of `length`; the target's `layers`,
 * `hidden`, `heads`, `kv_heads` and `ffn`; and one of these.
 *
 *     values   the logits and multipliers, at which one step's gradients are taken. OUT gets the
 *              weights', as gradients.c writes them.
 *     steps    of three windows each, to learn for at the `rate`
 *
 * Windows go two at a time. What is printed is a line for each list of numbers, after its name. */
#include "base/context.h"
#include "compress/width/fold_gates.h"
#include "eval/evaluate.h"
#include "layout/open.h"
#include "train/train.h"
#include "training_driver.h"

enum { BATCH = 3, MICRO_BATCH = 2 };

static tsr_dims target_of(tsr_dims d, const tsr_json *request)
{
    d.layers = tsr_json_get_count(request, "layers", d.layers);
    d.hidden = tsr_json_get_count(request, "hidden", d.hidden);
    d.heads = tsr_json_get_count(request, "heads", d.heads);
    d.kv_heads = tsr_json_get_count(request, "kv_heads", d.kv_heads);
    d.ffn = tsr_json_get_count(request, "ffn", d.ffn);
    return d;
}

static void print_noise(const tsr_l0 *l0, uint64_t steps)
{
    for (uint64_t step = 0; step < steps; step++)
        for (uint64_t first = 0; first < BATCH; first += MICRO_BATCH) {
            printf("\nnoise");
            for (size_t i = 0; i < l0->count; i++)
                printf(" %.17g", tsr_l0_noise(l0, step * BATCH + first, i));
        }
}

static bool print_folded_loss(tsr_scope *sc, const tsr_training *job, const tsr_dims *target)
{
    const tsr_model *model = job->trainer.model;
    const tsr_gates *gates = job->masks->gates;
    tsr_eval_result result;
    tsr_l0_settle(sc, job->masks, true);
    tsr_evaluation folded = {tsr_gates_fold(sc, model, gates, target), NULL,
                             tsr_gates_dropped(sc, &model->dims, gates), job->domains.at->windows,
                             job->resources};
    return folded.model && tsr_evaluate(sc, &folded, &result) &&
           printf("\nfolded %.9g", result.loss) > 0;
}

/* As in the second of ten steps, which is half way through the warm-up. */
static bool take_gradients(tsr_scope *sc, tsr_training job, const tsr_json *values, const char *out)
{
    tsr_l0 *l0 = job.masks;
    for (size_t i = 0; i < l0->count; i++)
        l0->state[i] = (float)json_object_get_double(tsr_json_at(values, i));
    job.trainer.windows = MICRO_BATCH;
    job.trainer.gate_bytes = l0->bytes;
    tsr_trainer *t = tsr_trainer_new(sc, &job.trainer);
    if (!t || !tsr_allocate_all(sc, job.resources, tsr_trainer_allocate, t) ||
        !tsr_trainer_start(t))
        return false;
    for (size_t first = 0; first < BATCH; first += MICRO_BATCH) {
        tsr_l0_sample(l0, first);
        if (!tsr_trainer_forward(t, tsr_sequences_part(job.domains.at->windows, first, MICRO_BATCH),
                                 l0->gates, &(tsr_losses){0}) ||
            !tsr_trainer_backward(t, 1 / (float)(BATCH * (job.trainer.length - 1))))
            return false;
        tsr_l0_backward(l0);
    }
    if (!tsr_l0_gather(sc, l0, 1, 10, &(double){0}))
        return false;
    printf("\ngradients");
    for (size_t i = 0; i < l0->count; i++)
        printf(" %.9g", l0->gradients[i]);
    return write_all(sc, tsr_trainer_masters(t), out);
}

/* Progress is shown between micro-batches too, and those are passed over. */
static void print_state(void *user, const char *task, uint64_t done, uint64_t total)
{
    static uint64_t shown;
    const tsr_training *job = user;
    const tsr_l0 *l0 = job->masks;
    (void)task;
    (void)total;
    if (done <= shown || done % (BATCH * job->trainer.length))
        return;
    shown = done;
    printf("\nvalues");
    for (size_t i = 0; i < l0->count; i++)
        printf(" %.9g", l0->state[i]);
    printf("\nsparsities");
    TSR_EACH(const tsr_l0_mask, mask, &l0->masks)
        printf(" %.9g", tsr_l0_sparsity(mask));
}

static bool take_steps(tsr_scope *sc, tsr_training job, double rate, const char *folder)
{
    job.optimizer = (tsr_optimizer){.rate = rate,
                                    .beta1 = 0.9,
                                    .beta2 = 0.95,
                                    .epsilon = 1e-8,
                                    .clip = 1,
                                    .warmup_steps = job.steps / 10,
                                    .decay = TSR_DECAY_COSINE,
                                    .final_share = 0.1};
    job.resources.backend->batch_rows = job.trainer.length / 2 + 1; /* for two at a time */
    tsr_context_on_progress(tsr_scope_context(sc), print_state, &job);
    tsr_work *work = tsr_work_open(sc, folder, tsr_json_object(sc));
    return work && tsr_train_as_step(sc, &job, work, "learning", &(tsr_trained){0});
}

static bool learn(tsr_scope *sc, void *arg)
{
    char **argv = arg;
    const tsr_model *model = tsr_model_open(sc, argv[1], &(tsr_read_options){0});
    const tsr_json *request = tsr_json_load(sc, argv[2], json_type_object);
    if (!model || !request)
        return false;
    tsr_dims target = target_of(model->dims, request);
    tsr_domain domain = {windows_of(sc, request), .state.proportion = 1};
    tsr_training job = {.trainer = {model, .length = domain.windows.length},
                        .domains = {&domain, .count = 1},
                        .batch_windows = BATCH,
                        .steps = tsr_json_get_count(request, "steps", 1),
                        .resources.backend = tsr_backend_open(sc, &(tsr_engine_options){0}),
                        .masks = tsr_l0_new(sc, &model->dims, &target, 7)};
    const tsr_json *values = tsr_json_get(request, "values");
    print_noise(job.masks, job.steps);
    if (values)
        return take_gradients(sc, job, values, argv[3]) && print_folded_loss(sc, &job, &target);
    return take_steps(sc, job, json_object_get_double(tsr_json_get(request, "rate")), argv[3]);
}

int main(int argc, char **argv)
{
    return argc == 4 ? run_driver(learn, argv) : 2;
}
