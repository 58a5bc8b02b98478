/* Comparing two vocabularies by hashes, so that only one tokenizer is in memory at a time. */
#include "eval/vocabularies.h"

#include "base/checked.h"
#include "base/context.h"
#include "layout/tokens/model_tokenizer.h"

/* A fine-tune may rename reserved tokens, which are a few in a hundred at most. Two tokenizers that
 * were trained apart agree on little but their bytes. */
enum { TOKENS_PER_RENAMED = 10 };

/* Of each id's text, or 0 where it has none; [vocab]. NULL without a tokenizer that can be run. */
static const uint64_t *hash_tokens(tsr_scope *sc, const tsr_model *model)
{
    tsr_scope *quiet = tsr_scope_muted(sc);
    const tsr_tokenizer *tokenizer = tsr_model_tokenizer(quiet, model);
    uint64_t *hashes = tokenizer ? TSR_ARRAY(sc, uint64_t, model->dims.vocab) : NULL;
    tsr_buffer text = {0};
    for (uint32_t id = 0; hashes && id < model->dims.vocab; id++) {
        text.count = 0;
        tsr_tokenizer_decode_token(quiet, tokenizer, id, false, &text);
        hashes[id] = text.count ? tsr_hash(0, text.at, text.count) : 0;
    }
    tsr_scope_free(quiet);
    return hashes;
}

static bool compare_shared(tsr_scope *sc, const tsr_model *base, const uint64_t *ours,
                           const uint64_t *theirs, uint64_t shared, const char *fix)
{
    uint64_t count = 0, first = 0;
    for (uint64_t id = 0; id < shared; id++)
        if (ours[id] && theirs[id] && ours[id] != theirs[id] && !count++)
            first = id;
    if (!count)
        return true;
    const char *found = tsr_format(sc,
                                   "the two models have other texts for %" PRIu64 " of %" PRIu64
                                   " tokens, starting with token %" PRIu64,
                                   count, shared, first);
    if (count > shared / TOKENS_PER_RENAMED)
        return tsr_fail(sc, "config-mismatch", base->path,
                        "%s, so their logits cannot be compared" TSR_FIX "%s", found, fix);
    tsr_warn(sc, "config-mismatch", base->path, "%s; their logits are compared by id", found);
    return true;
}

static bool compare(tsr_scope *sc, const tsr_model *model, const tsr_model *base, const char *fix)
{
    uint64_t our_count = model->dims.vocab, their_count = base->dims.vocab,
             shared = tsr_min(our_count, their_count);
    const uint64_t *theirs = hash_tokens(sc, base), *ours = theirs ? hash_tokens(sc, model) : NULL;
    if (ours && !compare_shared(sc, base, ours, theirs, shared, fix))
        return false;
    bool is_padding = ours || our_count == their_count;
    for (uint64_t id = shared; is_padding && id < tsr_max(our_count, their_count); id++)
        is_padding = !(our_count > their_count ? ours : theirs)[id];
    return is_padding ||
           tsr_fail(sc, "config-mismatch", base->path,
                    "this model has %" PRIu64 " tokens and the other %" PRIu64
                    ", %s, so their logits cannot be compared" TSR_FIX "%s",
                    their_count, our_count,
                    ours ? "and the rest are not just padding"
                         : "and one has no tokenizer to show that the rest are padding",
                    fix);
}

bool tsr_vocabularies_match(tsr_scope *sc, const tsr_model *model, const tsr_model *base,
                            const char *fix)
{
    tsr_scope *tmp = tsr_scope_child(sc);
    bool ok = compare(tmp, model, base, fix);
    tsr_scope_free(tmp);
    return ok;
}
