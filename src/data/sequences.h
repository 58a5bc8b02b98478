/* Sequences of tokens, one after another. Windows are the case in which all have one length. */
#ifndef TSR_DATA_SEQUENCES_H
#define TSR_DATA_SEQUENCES_H

#include "base/file.h"

typedef struct {
    const uint32_t *tokens; /* NULL while only their number is planned */
    size_t count;
    size_t length;         /* of each or, with offsets, at least the longest's */
    const size_t *offsets; /* [count + 1], rising, from any start; NULL for windows */

    /* Where the tokens are instead, if there are too many for memory. */
    const tsr_file *file;
    uint64_t file_offset;
} tsr_sequences;

/* How many tokens come before a sequence. `index` may be the count. */
static inline size_t tsr_sequence_start(tsr_sequences s, size_t index)
{
    return s.offsets ? s.offsets[index] - s.offsets[0] : index * s.length;
}

static inline size_t tsr_sequence_length(tsr_sequences s, size_t index)
{
    return tsr_sequence_start(s, index + 1) - tsr_sequence_start(s, index);
}

static inline size_t tsr_sequences_tokens(tsr_sequences s)
{
    return tsr_sequence_start(s, s.count);
}

/* Up to `most` of them, from `first` on. */
tsr_sequences tsr_sequences_part(tsr_sequences s, size_t first, size_t most);

/* Reads their tokens into the scope, if those are in a file. */
bool tsr_sequences_load(tsr_scope *sc, tsr_sequences *s);

/* A text shows a few thousand of a model's tokens, and a fit to those alone gives up whatever only
 * the others need. So some may be replaced by others, drawn from the whole vocabulary. */
typedef struct {
    double share;
    uint64_t vocabulary;
} tsr_substitution;

/* For a text of so many tokens. One that is long beside the vocabulary needs fewer replaced. */
tsr_substitution tsr_substitution_for(uint64_t tokens, uint64_t vocabulary);

/* A token has one replacement throughout a sequence, like a name that the model has not met, so
 * what is copied from earlier in the text still can be. Each sequence needs a seed of its own. */
void tsr_substitute(uint32_t *tokens, size_t count, uint64_t seed, tsr_substitution how);

/* Of their number and their tokens, which must not be in a file. */
uint64_t tsr_sequences_hash(uint64_t seed, tsr_sequences s);

/* This rank's run of them, which may be empty. What it shows is then summed over the team. */
tsr_sequences tsr_sequences_share(const tsr_scope *sc, tsr_sequences s);

#endif
