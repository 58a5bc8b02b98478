/* Parts of a list of sequences. */
#include "data/sequences.h"

#include <math.h>

#include "base/checked.h"
#include "base/team.h"

tsr_sequences tsr_sequences_part(tsr_sequences s, size_t first, size_t most)
{
    return (tsr_sequences){s.tokens ? s.tokens + tsr_sequence_start(s, first) : NULL,
                           tsr_min(most, s.count - first),
                           s.length,
                           s.offsets ? s.offsets + first : NULL,
                           s.file,
                           s.file_offset + tsr_sequence_start(s, first) * sizeof *s.tokens};
}

bool tsr_sequences_load(tsr_scope *sc, tsr_sequences *s)
{
    const tsr_file *file = s->file;
    if (!file)
        return true;
    size_t count = tsr_sequences_tokens(*s);
    uint32_t *tokens = TSR_ARRAY(sc, uint32_t, count);
    s->tokens = tokens;
    s->file = NULL;
    return tsr_file_read(sc, file, s->file_offset, count * sizeof *tokens, tokens);
}

tsr_substitution tsr_substitution_for(uint64_t tokens, uint64_t vocabulary)
{
    const double largest_share = 0.15, draws_per_token_of_vocabulary = 0.25;
    double draws = draws_per_token_of_vocabulary * (double)vocabulary;
    return (tsr_substitution){fmin(largest_share, draws / (double)tokens), vocabulary};
}

void tsr_substitute(uint32_t *tokens, size_t count, uint64_t seed, tsr_substitution how)
{
    for (size_t i = 0; i < count; i++) {
        uint64_t draw = tsr_hash(seed, &tokens[i], sizeof *tokens);
        if ((uint32_t)draw < how.share * 0x1p32)
            tokens[i] = (uint32_t)((draw >> 32) % how.vocabulary);
    }
}

uint64_t tsr_sequences_hash(uint64_t seed, tsr_sequences s)
{
    size_t bytes = s.tokens ? tsr_sequences_tokens(s) * sizeof *s.tokens : 0;
    return tsr_hash(seed + s.count, s.tokens, bytes);
}

tsr_sequences tsr_sequences_share(const tsr_scope *sc, tsr_sequences s)
{
    tsr_share share = tsr_team_share(sc, s.count);
    return tsr_sequences_part(s, share.first, share.end - share.first);
}
