/* The masks' logits and multipliers: drawing from them, their constraints, and their updates.
 *
 * With s a row's expected sparsity and t the share that is to go by now, the loss gains the mean
 * over each mask's rows of
 *
 *     m1 (s - t) + m2 (s - t)^2
 *
 * which the multipliers m1 and m2 are there to make as large as they can. */
#include "train/l0.h"

#include <math.h>
#include <string.h>

#include "base/team.h"
#include "edit/masks/hard_concrete.h"

static size_t units_of(const tsr_l0_mask *mask)
{
    return mask->rows * mask->width;
}

void *tsr_l0_alloc(tsr_scope *sc, tsr_l0 *l0, size_t count, size_t item_bytes)
{
    l0->bytes += count * item_bytes;
    return tsr_alloc(sc, count, item_bytes);
}

static void list_masks(tsr_scope *sc, tsr_l0 *l0, const tsr_dims *target)
{
    const tsr_dims *d = &l0->dims;
    const tsr_l0_mask all[] = {
        {TSR_L0_LAYERS, "layers", 1, d->layers, .target = target->layers},
        {TSR_L0_HIDDEN, "hidden", 1, d->hidden, .target = target->hidden},
        {TSR_L0_KV_HEADS, "kv_heads", d->layers, d->kv_heads, .target = target->kv_heads},
        {TSR_L0_QUERIES, "queries", d->layers * d->kv_heads, d->heads / d->kv_heads,
         .target = target->heads / target->kv_heads},
        {TSR_L0_FFN, "ffn", d->layers, d->ffn, .target = target->ffn},
    };
    for (const tsr_l0_mask *mask = all; mask < all + TSR_COUNT(all); mask++) {
        if (mask->target == mask->width)
            continue;
        TSR_PUSH(sc, &l0->masks, *mask);
        l0->count += units_of(mask) + TSR_L0_MULTIPLIERS;
    }
}

tsr_l0 *tsr_l0_new(tsr_scope *sc, const tsr_dims *dims, const tsr_dims *target, uint64_t seed)
{
    tsr_l0 *l0 = TSR_NEW(sc, tsr_l0);
    *l0 = (tsr_l0){*dims, .rate = 1, .warmup_share = 0.2, .seed = seed};
    list_masks(sc, l0, target);
    float *values = l0->state = tsr_l0_alloc(sc, l0, 3 * l0->count, sizeof *l0->state);
    l0->gradients = tsr_l0_alloc(sc, l0, l0->count, sizeof *l0->gradients);
    TSR_EACH(tsr_l0_mask, mask, &l0->masks) {
        size_t units = units_of(mask);
        l0->of_kind[mask->kind] = mask;
        mask->logits = values;
        mask->multipliers = values + units;
        mask->d_logits = l0->gradients + (values - l0->state);
        mask->d_multipliers = mask->d_logits + units;
        mask->factors = tsr_l0_alloc(sc, l0, units, sizeof *mask->factors);
        mask->slopes = tsr_l0_alloc(sc, l0, units, sizeof *mask->slopes);
        for (size_t i = 0; i < units; i++)
            mask->logits[i] = TSR_LOGIT_LIMIT;
        values += units + TSR_L0_MULTIPLIERS;
    }
    tsr_l0_gates_new(sc, l0);
    return l0;
}

void tsr_l0_keep(tsr_l0 *l0, tsr_step *step)
{
    tsr_step_add_result(step, l0->state, 3 * l0->count * sizeof *l0->state);
}

/* ---- Factors -------------------------------------------------------------------------------- */

double tsr_l0_noise(const tsr_l0 *l0, uint64_t micro_batch, uint64_t index)
{
    uint64_t place[] = {micro_batch, index};
    return ldexp((double)(tsr_hash(l0->seed, place, sizeof place) >> 11), -53);
}

void tsr_l0_sample(tsr_l0 *l0, uint64_t micro_batch)
{
    TSR_EACH(tsr_l0_mask, mask, &l0->masks)
        for (size_t i = 0, first = (size_t)(mask->logits - l0->state); i < units_of(mask); i++)
            mask->factors[i] = tsr_concrete_sample(
                mask->logits[i], tsr_l0_noise(l0, micro_batch, first + i), &mask->slopes[i]);
    tsr_l0_gates_set(l0);
}

void tsr_l0_settle(tsr_scope *sc, tsr_l0 *l0, bool at_target)
{
    TSR_EACH(tsr_l0_mask, mask, &l0->masks) {
        memcpy(mask->factors, mask->logits, units_of(mask) * sizeof *mask->factors);
        for (size_t row = 0; row < mask->rows; row++)
            tsr_concrete_settle(sc, mask->factors + row * mask->width, mask->width,
                                at_target ? mask->target : 0);
    }
    tsr_l0_gates_set(l0);
}

/* ---- Constraints ---------------------------------------------------------------------------- */

/* If the logits were all raised by `shift`. */
static double sparsity_of(const float *logits, size_t count, float shift)
{
    double zeros = 0;
    for (size_t i = 0; i < count; i++)
        zeros += tsr_concrete_zero_probability(tsr_concrete_clamp(logits[i] + shift));
    return zeros / (double)count;
}

double tsr_l0_sparsity(const tsr_l0_mask *mask)
{
    return sparsity_of(mask->logits, units_of(mask), 0);
}

double tsr_l0_target_sparsity(const tsr_l0_mask *mask)
{
    return 1 - (double)mask->target / (double)mask->width;
}

/* The derivative of the probability of a zero. */
static double zero_slope(float logit)
{
    double p = tsr_concrete_zero_probability(logit);
    return -p * (1 - p);
}

static void constrain(const tsr_l0_mask *mask, double sparsity)
{
    for (size_t first = 0; first < units_of(mask); first += mask->width) {
        double surplus = sparsity_of(mask->logits + first, mask->width, 0) - sparsity,
               d_sparsity = mask->multipliers[0] + 2 * mask->multipliers[1] * surplus;
        mask->d_multipliers[0] += surplus / (double)mask->rows;
        mask->d_multipliers[1] += surplus * surplus / (double)mask->rows;
        for (size_t i = first; i < first + mask->width; i++)
            mask->d_logits[i] += d_sparsity * zero_slope(mask->logits[i]) / (double)units_of(mask);
    }
}

/* The multiplier of a row is what a zero costs in it on average. The logits of the units that are
 * worth more then rise, and the others fall. */
static void constrain_exactly(const tsr_l0_mask *mask)
{
    for (size_t first = 0; first < units_of(mask); first += mask->width) {
        double cost = 0, zeros = 0;
        for (size_t i = first; i < first + mask->width; i++) {
            cost += mask->d_logits[i];
            zeros += zero_slope(mask->logits[i]);
        }
        for (size_t i = first; i < first + mask->width; i++)
            mask->d_logits[i] -= cost / zeros * zero_slope(mask->logits[i]);
    }
}

void tsr_l0_make_exact(tsr_l0 *l0)
{
    l0->is_exact = true;
    TSR_EACH(tsr_l0_mask, mask, &l0->masks)
        mask->first_sparsity = tsr_l0_sparsity(mask);
}

bool tsr_l0_gather(tsr_scope *sc, tsr_l0 *l0, uint64_t step, uint64_t steps, double *squares)
{
    if (!tsr_team_sum(sc, l0->gradients, l0->count))
        return false;
    double warmup = l0->warmup_share * (double)steps;
    l0->warmth = (double)step < warmup ? (double)step / warmup : 1;
    TSR_EACH(const tsr_l0_mask, mask, &l0->masks)
        if (l0->is_exact)
            constrain_exactly(mask);
        else
            constrain(mask, l0->warmth * tsr_l0_target_sparsity(mask));
    for (size_t i = 0; i < l0->count; i++)
        *squares += l0->gradients[i] * l0->gradients[i];
    return true;
}

/* ---- Updates -------------------------------------------------------------------------------- */

/* AdamW without decay, on a run of the state. These few values stay on the host. */
static void descend(tsr_l0 *l0, float *values, size_t count, const tsr_adamw_step *step,
                    double rate)
{
    float *first = values + l0->count, *second = first + l0->count;
    const double *gradients = l0->gradients + (values - l0->state);
    double first_share = 1 - pow(step->beta1, (double)step->step),
           second_share = 1 - pow(step->beta2, (double)step->step);
    for (size_t i = 0; i < count; i++) {
        float gradient = (float)gradients[i] * step->gradient_scale;
        first[i] = step->beta1 * first[i] + (1 - step->beta1) * gradient;
        second[i] = step->beta2 * second[i] + (1 - step->beta2) * gradient * gradient;
        values[i] -= (float)(rate * first[i] / first_share /
                             (sqrt(second[i] / second_share) + step->epsilon));
    }
}

/* Even the lowest logit is not always drawn as 0, so in the end a row is asked only for the
 * sparsity that it has with every logit at a limit. */
static void shift_rows(const tsr_l0_mask *mask, double warmth)
{
    enum { HALVINGS = 12 };
    double target = tsr_l0_target_sparsity(mask),
           last = target * tsr_concrete_zero_probability(-TSR_LOGIT_LIMIT) +
                  (1 - target) * tsr_concrete_zero_probability(TSR_LOGIT_LIMIT),
           sparsity = mask->first_sparsity + warmth * (last - mask->first_sparsity);
    for (float *row = mask->logits; row < mask->logits + units_of(mask); row += mask->width) {
        float shift = 0;
        for (int i = 0; i < HALVINGS; i++) {
            float stride = ldexpf(TSR_LOGIT_LIMIT, -i);
            shift += sparsity_of(row, mask->width, shift) > sparsity ? stride : -stride;
        }
        for (size_t i = 0; i < mask->width; i++)
            row[i] += shift;
    }
}

void tsr_l0_update(tsr_l0 *l0, tsr_adamw_step step, double share)
{
    TSR_EACH(tsr_l0_mask, mask, &l0->masks) {
        descend(l0, mask->logits, units_of(mask), &step, share * l0->rate);
        descend(l0, mask->multipliers, TSR_L0_MULTIPLIERS, &step, -share * l0->rate);
        if (l0->is_exact)
            shift_rows(mask, l0->warmth);
        for (size_t i = 0; i < units_of(mask); i++)
            mask->logits[i] = tsr_concrete_clamp(mask->logits[i]);
    }
    memset(l0->gradients, 0, l0->count * sizeof *l0->gradients);
}
