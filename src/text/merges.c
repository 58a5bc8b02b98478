/* From scores to a list of merges.
 *
 * A piece can often be cut into two other pieces in several ways, but only one of them ever makes
 * it. Wherever it forms, no merge has crossed its ends, so what happened between them is what
 * happens to its text alone. Running BPE on that text therefore finds its one merge, and a piece
 * at which the run does not arrive needs none. This halves the usual list of all cuts, and leaves
 * no tie between two cuts of one piece for the order of the list to get wrong. */
#include <math.h>
#include <stdlib.h>

#include "base/context.h"
#include "base/limits.h"
#include "text/vocabulary.h"

/* One of the stretches into which a piece's text is cut so far. */
typedef struct {
    uint32_t start;
    float score; /* of joining it to the next one; -INFINITY if that makes no piece */
} symbol;

typedef struct {
    float score;
    uint32_t size, id;
} candidate;

static bool can_merge_into(const tsr_piece *piece)
{
    return piece->kind == TSR_PIECE_NORMAL || piece->kind == TSR_PIECE_UNUSED;
}

static size_t id_of(const tsr_vocabulary *vocabulary, tsr_bytes text, size_t start, size_t end)
{
    size_t id = tsr_map_get(&vocabulary->ids, (tsr_bytes){text.at + start, end - start});
    return id != TSR_ABSENT && can_merge_into(&vocabulary->pieces.at[id]) ? id : TSR_ABSENT;
}

static void score_pair(const tsr_vocabulary *vocabulary, tsr_bytes text, symbol *pair)
{
    size_t id = id_of(vocabulary, text, pair[0].start, pair[2].start);
    pair->score = id == TSR_ABSENT ? -INFINITY : vocabulary->pieces.at[id].score;
}

/* Where the two halves meet when BPE has `text` down to two; 0 if it never does. */
static size_t last_cut(const tsr_vocabulary *vocabulary, tsr_bytes text)
{
    symbol symbols[TSR_MAX_TOKEN_BYTES + 1]; /* [count], then one that marks the end */
    size_t count = 0;
    for (uint32_t at = 0; at < text.size; at++)
        if (vocabulary->pattern || (text.at[at] & 0xC0) != 0x80)
            symbols[count++].start = at;
    symbols[count].start = (uint32_t)text.size;
    for (size_t i = 0; count > 2 && i + 1 < count; i++)
        score_pair(vocabulary, text, &symbols[i]);

    while (count > 2) {
        size_t best = 0;
        for (size_t i = 1; i + 1 < count; i++)
            best = symbols[i].score > symbols[best].score ? i : best;
        if (symbols[best].score == -INFINITY)
            return 0;
        count--;
        memmove(&symbols[best + 1], &symbols[best + 2], (count - best) * sizeof(symbol));
        if (count > 2 && best > 0)
            score_pair(vocabulary, text, &symbols[best - 1]);
        if (count > 2 && best + 1 < count)
            score_pair(vocabulary, text, &symbols[best]);
    }
    return count == 2 ? symbols[1].start : 0;
}

static bool add_merge(tsr_scope *sc, const char *path, tsr_vocabulary *vocabulary, uint32_t id)
{
    const tsr_piece *piece = &vocabulary->pieces.at[id];
    size_t cut = last_cut(vocabulary, piece->text);
    if (!cut)
        return true;
    size_t left = id_of(vocabulary, piece->text, 0, cut);
    size_t right = id_of(vocabulary, piece->text, cut, piece->text.size);
    const char *flaw = piece->kind == TSR_PIECE_UNUSED ? "is marked unused, yet merges lead to it"
                       : left == TSR_ABSENT || right == TSR_ABSENT
                           ? "is made from a character that is no token"
                           : NULL;
    if (flaw)
        return tsr_fail(sc, "unsupported-tokenizer", path,
                        "token %u, '%s', %s; a list of merges cannot express that", id,
                        tsr_piece_name(sc, vocabulary, id), flaw);
    TSR_PUSH(sc, &vocabulary->merges, (tsr_merge){(uint32_t)left, (uint32_t)right, id});
    return true;
}

/* Llama 2 gives all its runs of spaces one score. The leftmost pair wins, so a run grows from its
 * left end, and ranking longer pieces first does the same. */
static int compare_candidates(const void *first, const void *second)
{
    const candidate *a = first, *b = second;
    if (a->score != b->score)
        return a->score > b->score ? -1 : 1;
    if (a->size != b->size)
        return a->size > b->size ? -1 : 1;
    return (a->id > b->id) - (a->id < b->id);
}

/* Given x y z, and equal scores for xy and yz, BPE takes xy. So must the list. */
static bool check_ties(tsr_scope *sc, tsr_scope *temporary, const char *path,
                       const tsr_vocabulary *vocabulary)
{
    const tsr_piece *pieces = vocabulary->pieces.at;
    /* By id: the latest merge with that piece on its left. */
    const tsr_merge **rivals = TSR_ARRAY(temporary, const tsr_merge *, vocabulary->pieces.count);
    TSR_EACH(const tsr_merge, merge, &vocabulary->merges) {
        const tsr_merge *rival = rivals[merge->right];
        if (rival && pieces[rival->joined].score == pieces[merge->joined].score)
            return tsr_fail(sc, "unsupported-tokenizer", path,
                            "'%s' and '%s' overlap and have the same score; a list of merges "
                            "cannot express that",
                            tsr_piece_name(sc, vocabulary, merge->joined),
                            tsr_piece_name(sc, vocabulary, rival->joined));
        rivals[merge->left] = merge;
    }
    return true;
}

bool tsr_vocabulary_find_merges(tsr_scope *sc, const char *path, tsr_vocabulary *vocabulary)
{
    tsr_scope *temporary = tsr_scope_child(sc);
    candidate *candidates = TSR_ARRAY(temporary, candidate, vocabulary->pieces.count);
    size_t count = 0;
    for (uint32_t id = 0; id < vocabulary->pieces.count; id++) {
        const tsr_piece *piece = &vocabulary->pieces.at[id];
        if (can_merge_into(piece))
            candidates[count++] = (candidate){piece->score, (uint32_t)piece->text.size, id};
    }
    qsort(candidates, count, sizeof *candidates, compare_candidates);

    vocabulary->merges.at = TSR_ARRAY(sc, tsr_merge, count);
    vocabulary->merges.capacity = count;
    bool ok = true;
    for (size_t i = 0; ok && i < count; i++)
        ok = add_merge(sc, path, vocabulary, candidates[i].id);
    ok = ok && check_ties(sc, temporary, path, vocabulary);
    tsr_scope_free(temporary);
    return ok;
}
