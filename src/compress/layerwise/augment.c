/* The windows that healing is calibrated on, with some of their tokens replaced at random. */
#include "compress/layerwise/layerwise.h"

#include "base/team.h"

tsr_sequences tsr_augment_tokens(tsr_scope *sc, tsr_sequences all, uint64_t vocabulary)
{
    tsr_substitution how = tsr_substitution_for(tsr_sequences_tokens(all), vocabulary);
    tsr_sequences own = tsr_sequences_share(sc, all);
    uint64_t first = tsr_team_share(sc, all.count).first;
    uint32_t *tokens = tsr_clone(sc, own.tokens, tsr_sequences_tokens(own), sizeof *tokens);
    for (size_t i = 0; i < own.count; i++)
        tsr_substitute(tokens + tsr_sequence_start(own, i), tsr_sequence_length(own, i), first + i,
                       how);
    own.tokens = tokens;
    return own;
}
