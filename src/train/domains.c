/* Every draw is a hash of the seed and of its own number, so the counts are all the state. */
#include "train/domains.h"

#include <math.h>
#include <string.h>

static uint64_t random_at(uint64_t seed, uint64_t index)
{
    return tsr_hash(seed, &index, sizeof index);
}

/* Place `index` of a random order of the numbers below `count`, which takes no memory. A Feistel
 * network permutes the numbers of an even count of bits, and is repeated until one is low enough.
 */
static uint64_t permute(uint64_t seed, uint64_t index, uint64_t count)
{
    enum { ROUNDS = 4 };
    unsigned half = 1;
    while (count >> half >> half)
        half++;
    uint64_t mask = (UINT64_C(1) << half) - 1;
    do {
        for (uint64_t round = 0; round < ROUNDS; round++) {
            uint64_t low = index & mask, mixed = random_at(random_at(seed, round), low) & mask;
            index = low << half | ((index >> half) ^ mixed);
        }
    } while (index >= count);
    return index;
}

static uint64_t next_draw(const tsr_domains *d)
{
    uint64_t drawn = 0;
    for (size_t i = 0; i < d->count; i++)
        drawn += d->at[i].state.drawn;
    return random_at(d->seed, drawn);
}

static tsr_domain *choose(const tsr_domains *d, uint64_t draw)
{
    double left = ldexp((double)(draw >> 11), -53);
    tsr_domain *domain = d->at;
    for (; domain < d->at + d->count - 1 && left >= domain->state.proportion; domain++)
        left -= domain->state.proportion;
    return domain;
}

static tsr_sequences next_window(const tsr_domains *d, tsr_domain *domain)
{
    uint64_t count = domain->windows.count, pass = domain->state.drawn / count,
             index = domain->state.drawn++ % count;
    if (d->shuffles)
        index =
            permute(random_at(~d->seed, pass * d->count + (size_t)(domain - d->at)), index, count);
    return tsr_sequences_part(domain->windows, index, 1);
}

bool tsr_domains_draw(tsr_scope *sc, const tsr_domains *d, size_t count, size_t first, size_t end,
                      tsr_sequences *windows)
{
    size_t length = d->at->windows.length;
    uint32_t *tokens = tsr_alloc(sc, end - first, length * sizeof *tokens);
    *windows = (tsr_sequences){tokens, end - first, .length = length};
    for (size_t i = 0; i < count; i++) {
        uint64_t draw = next_draw(d);
        tsr_sequences window = next_window(d, choose(d, draw));
        if (i < first || i >= end)
            continue;
        if (!tsr_sequences_load(sc, &window))
            return false;
        memcpy(tokens, window.tokens, length * sizeof *tokens);
        tsr_substitute(tokens, length, draw, d->substitution);
        tokens += length;
    }
    return true;
}

static double log_weight(const tsr_domain *domain)
{
    return log(domain->state.proportion) + domain->state.loss - domain->state.reference_loss;
}

static void reweight(const tsr_domains *d)
{
    const double smoothing = 1e-4;
    double highest = -INFINITY, sum = 0;
    TSR_EACH(const tsr_domain, domain, d)
        highest = fmax(highest, log_weight(domain));
    TSR_EACH(const tsr_domain, domain, d)
        sum += exp(log_weight(domain) - highest);
    TSR_EACH(tsr_domain, domain, d)
        domain->state.proportion = (1 - smoothing) * exp(log_weight(domain) - highest) / sum +
                                   smoothing / (double)d->count;
}

static void remember(tsr_domain_state *s, uint64_t step)
{
    if (s->evaluation_count == TSR_MOST_EVALUATIONS) {
        s->evaluation_count /= 2;
        for (size_t i = 0; i < s->evaluation_count; i++)
            s->evaluations[i] = s->evaluations[2 * i + 1];
    }
    if (!s->evaluation_count || step % s->evaluations->step == 0)
        s->evaluations[s->evaluation_count++] =
            (tsr_domain_evaluation){step, s->loss, s->proportion};
}

void tsr_domains_update(const tsr_domains *d, uint64_t step)
{
    if (!d->is_fixed)
        reweight(d);
    TSR_EACH(tsr_domain, domain, d)
        remember(&domain->state, step);
}

void tsr_domains_keep(const tsr_domains *d, tsr_step *step)
{
    TSR_EACH(tsr_domain, domain, d)
        tsr_step_add_result(step, &domain->state, sizeof domain->state);
}
