/* Overlap of n-grams. The keys of the tables are the tokens themselves, where they lie. */
#include "data/repeats.h"

#include <math.h>

#include "base/checked.h"
#include "base/context.h"
#include "base/map.h"

enum { RUN_TOKENS = 32, SHORTEST_RUN_TOKENS = 16, BOILERPLATE_RUN_TOKENS = 8 };
enum { MOST_RUNS_KEPT = 1 << 14, TOKENS_AT_ONCE = 1 << 20 };

static tsr_bytes run_at(const uint32_t *tokens, size_t length)
{
    return (tsr_bytes){(const uint8_t *)tokens, length * sizeof *tokens};
}

tsr_sequences tsr_without_boilerplate(tsr_scope *sc, tsr_sequences windows,
                                      const tsr_tokens *boilerplate)
{
    enum { RUN = BOILERPLATE_RUN_TOKENS };
    tsr_map runs = {0};
    for (size_t i = 0; i + RUN <= boilerplate->count; i++)
        tsr_map_enter(sc, &runs, run_at(boilerplate->at + i, RUN));
    if (!runs.count)
        return windows;

    uint32_t *kept = TSR_ARRAY(sc, uint32_t, tsr_sequences_tokens(windows));
    size_t *offsets = TSR_ARRAY(sc, size_t, windows.count + 1), count = 0;
    for (size_t w = 0; w < windows.count; offsets[++w] = count) {
        const uint32_t *tokens = windows.tokens + w * windows.length;
        for (size_t i = 0, covered = 0; i < windows.length; i++) {
            if (i + RUN <= windows.length &&
                tsr_map_get(&runs, run_at(tokens + i, RUN)) != TSR_ABSENT)
                covered = i + RUN;
            if (i >= covered)
                kept[count++] = tokens[i];
        }
    }
    return (tsr_sequences){kept, windows.count, windows.length, .offsets = offsets};
}

/* Sums the counts of the runs that `other` has, and clears them. */
static size_t take_counts(const tsr_map *runs, size_t *counts, tsr_sequences other, size_t run)
{
    size_t sum = 0;
    for (size_t i = 0; i + run <= tsr_sequences_tokens(other); i++) {
        size_t index = tsr_map_get(runs, run_at(other.tokens + i, run));
        if (index != TSR_ABSENT) {
            sum += counts[index];
            counts[index] = 0;
        }
    }
    return sum;
}

bool tsr_share_repeated_from(tsr_scope *sc, tsr_sequences text, tsr_sequences other,
                             const tsr_tokens *boilerplate, double *share)
{
    size_t run = tsr_min(RUN_TOKENS, text.length), all = 0, repeated = 0,
           step = tsr_ceil_div(TOKENS_AT_ONCE, other.length);
    size_t *counts = TSR_ARRAY(sc, size_t, tsr_sequences_tokens(text)); /* of each distinct run */
    tsr_map runs = {0};
    for (size_t s = 0; s < text.count; s++)
        for (size_t i = tsr_sequence_start(text, s); i + run <= tsr_sequence_start(text, s + 1);
             i++, all++)
            counts[tsr_map_add(sc, &runs, run_at(text.tokens + i, run), runs.count)]++;

    tsr_scope *tmp = tsr_scope_child(sc);
    for (size_t first = 0; first < other.count; first += step) {
        tsr_sequences part = tsr_sequences_part(other, first, step);
        if (!tsr_keep_going(sc) || !tsr_sequences_load(tmp, &part))
            return false;
        repeated +=
            take_counts(&runs, counts, tsr_without_boilerplate(tmp, part, boilerplate), run);
        tsr_scope_free(tmp);
    }
    *share = all && run >= SHORTEST_RUN_TOKENS ? (double)repeated / (double)all : NAN;
    return true;
}

/* A long text is judged by the runs whose hash is a multiple of a stride. Equal runs are picked
 * alike, so the distinct ones among those are a fair sample. */
double tsr_share_repeated(tsr_scope *sc, tsr_sequences text)
{
    size_t tokens = tsr_sequences_tokens(text);
    if (tokens < RUN_TOKENS)
        return NAN;
    size_t all = tokens - RUN_TOKENS + 1, stride = tsr_ceil_div(all, MOST_RUNS_KEPT), picked = 0;
    tsr_map runs = {0};
    for (size_t i = 0; i < all; i++) {
        tsr_bytes run = run_at(text.tokens + i, RUN_TOKENS);
        if (tsr_hash(0, run.at, run.size) % stride == 0) {
            tsr_map_enter(sc, &runs, run);
            picked++;
        }
    }
    return picked ? 1 - (double)runs.count / (double)picked : 1;
}
