/* Softmaxes over the vocabulary, for losses and sampling. */
#include "backend/cuda/launch.cuh"
#include "backend/cuda/ops.cuh"

namespace tsr
{

/* ---- The vocabulary. A block takes a row. --------------------------------------------------- */

namespace
{
struct peak {
    float value;
    unsigned index; /* the first that has it */
};
} // namespace

/* Passes over NaNs. */
static __device__ peak block_peak(const float *x, size_t count)
{
    peak own = {-INFINITY, 0};
#pragma unroll 4
    for (unsigned c = threadIdx.x; c < count; c += blockDim.x)
        if (x[c] > own.value)
            own = {x[c], c};
    float highest = block_reduce(own.value, max_of());
    return {highest, block_reduce(own.value == highest ? own.index : UINT32_MAX, min_of())};
}

/* exp(logit - max), which is 0 for a token that is ruled out even if all so far are. */
static __device__ float relative_weight(float logit, float max)
{
    return logit == -INFINITY ? 0 : expf(logit - max);
}

static __global__ void logit_stats_kernel(tsr_logit_stats *all, matrix logits, matrix base_logits,
                                          size_t first_token, const uint32_t *targets)
{
    size_t r = blockIdx.x, count = logits.columns, target = targets[r] - first_token;
    const float *model = &logits(r, 0);
    tsr_logit_stats stats = all[r];

#pragma unroll
    for (int side = 0; side < 2; side++) {
        bool is_base = side == 1;
        if (is_base && !base_logits.at)
            break;
        const float *x = is_base ? &base_logits(r, 0) : model;
        auto &own = stats.of[side];
        peak top = block_peak(x, count);
        if (first_token == 0 || own.sum == 0 || top.value > own.max) {
            double shrink = own.sum == 0 ? 0 : exp(double(own.max) - top.value);
            own.sum *= shrink;
            if (is_base)
                stats.divergence *= shrink;
            own.max = top.value;
            own.argmax = uint32_t(first_token + top.index);
        }
        if (target < count)
            own.target = x[target];

        double sum = 0, divergence = 0;
#pragma unroll 4
        for (size_t c = threadIdx.x; c < count; c += blockDim.x) {
            double weight = relative_weight(x[c], own.max);
            sum += weight;
            if (is_base && weight != 0)
                divergence += weight * (double(x[c]) - model[c]);
        }
        own.sum += block_reduce(sum, sum_of());
        if (is_base) {
            stats.divergence += block_reduce(divergence, sum_of());
            tsr_error error = block_error(model, x, count);
            stats.error = {fmaxf(stats.error.max_abs_diff, error.max_abs_diff),
                           fmaxf(stats.error.max_abs, error.max_abs)};
        }
    }
    if (threadIdx.x == 0)
        all[r] = stats;
}

void logit_stats(gpu &g, tsr_logit_stats *stats, const tsr_logit_part *part)
{
    size_t rows = part->logits.rows;
    tsr_logit_stats *copy = send(g, stats, rows);
    const uint32_t *targets = send(g, part->targets, rows);
    launch(g, logit_stats_kernel, unsigned(rows), row_threads(part->logits.columns), copy,
           use(g, part->logits), use(g, part->base_logits), part->first_token, targets);
    fetch(g, stats, copy, rows);
}

static __global__ void overlap_kernel(float *sums, const tsr_logit_stats *all, matrix logits,
                                      matrix base_logits)
{
    size_t r = blockIdx.x;
    const auto &ours = all[r].of[0], &theirs = all[r].of[1];
    float our_scale = float(1 / ours.sum), their_scale = float(1 / theirs.sum);
    double sum = 0;
#pragma unroll 4
    for (size_t c = threadIdx.x; c < logits.columns; c += blockDim.x)
        sum += fminf(relative_weight(logits(r, c), ours.max) * our_scale,
                     relative_weight(base_logits(r, c), theirs.max) * their_scale);
    sum = block_reduce(sum, sum_of());
    if (threadIdx.x == 0)
        sums[r] = float(sum);
}

void overlaps(gpu &g, float *sums, const tsr_logit_stats *stats, const tsr_logit_part *part)
{
    size_t rows = part->logits.rows;
    float *found = take<float>(g, rows);
    const tsr_logit_stats *sent = send(g, stats, rows);
    launch(g, overlap_kernel, unsigned(rows), row_threads(part->logits.columns), found, sent,
           use(g, part->logits), use(g, part->base_logits));
    fetch(g, sums, found, rows);
}

void logits_backward(gpu &g, const tsr_logit_part *part, const tsr_logit_loss *loss)
{
    matrix logits = use(g, part->logits), base = use(g, part->base_logits);
    const tsr_logit_stats *stats = send(g, loss->stats, logits.rows);
    const float *weights = send(g, loss->weights, logits.rows);
    const uint32_t *targets = base.at ? nullptr : send(g, part->targets, logits.rows);
    size_t first_token = part->first_token;
    float cap = loss->cap;
    fill(g, logits, [=] __device__(size_t r, size_t c) {
        const auto &ours = stats[r].of[0], &theirs = stats[r].of[1];
        float x = logits(r, c), slope = cap == 0 ? 1 : 1 - x / cap * (x / cap);
        float wanted = base.at ? relative_weight(base(r, c), theirs.max) / float(theirs.sum)
                               : float(targets[r] == first_token + c);
        return (relative_weight(x, ours.max) / float(ours.sum) - wanted) * weights[r] * slope;
    });
}

/* The first of `count` at which the running sum of the weights passes `goal`, or else the last that
 * has any weight. Takes the weights before it off the goal. */
template <typename Weight>
static __device__ size_t find_passing(size_t count, double &goal, Weight weight)
{
    size_t last = 0;
    double before = 0, sum = 0;
    for (size_t i = 0; i < count && sum <= goal; i++) {
        double own = weight(i);
        if (own > 0) {
            last = i;
            before = sum;
        }
        sum += own;
    }
    goal -= before;
    return last;
}

/* Each thread sums one run of tokens. The first then finds the run, and the token within it. */
static __global__ void sample_kernel(uint32_t *tokens, matrix logits, double temperature,
                                     const double *draws)
{
    __shared__ double run_sums[BLOCK_THREADS];
    const float *x = &logits(blockIdx.x, 0);
    size_t count = logits.columns, run = ceil_div(count, blockDim.x);
    peak top = block_peak(x, count);
    double divisor = temperature > 0 ? temperature : 1;
    auto weight = [&](size_t c) {
        return c < count ? exp((double(x[c]) - top.value) / divisor) : 0;
    };

    double sum = 0;
    for (size_t i = 0; i < run; i++)
        sum += weight(threadIdx.x * run + i);
    run_sums[threadIdx.x] = sum;
    double total = block_reduce(sum, sum_of());
    if (threadIdx.x != 0)
        return;

    size_t token = top.index;
    if (!isfinite(total)) {
        token = UINT32_MAX;
    } else if (temperature > 0) {
        double goal = draws[blockIdx.x] * total;
        size_t first = run * find_passing(blockDim.x, goal, [&](size_t i) { return run_sums[i]; });
        token = first + find_passing(run, goal, [&](size_t i) { return weight(first + i); });
    }
    tokens[blockIdx.x] = uint32_t(token);
}

void sample(gpu &g, uint32_t *tokens, tsr_matrix logits, double temperature, const double *draws)
{
    uint32_t *drawn = take<uint32_t>(g, logits.rows);
    const double *sent_draws = temperature > 0 ? send(g, draws, logits.rows) : nullptr;
    launch(g, sample_kernel, unsigned(logits.rows), row_threads(logits.columns), drawn,
           use(g, logits), temperature, sent_draws);
    fetch(g, tokens, drawn, logits.rows);
}

} // namespace tsr
