/* Buffers that a thread keeps between reads, for what costs much more to fetch in small pieces.
 * Nothing may depend on a buffer still being there. */
#ifndef TSR_BASE_CACHE_H
#define TSR_BASE_CACHE_H

#include "base/scope.h"

enum { TSR_CACHE_SLOTS = 12 };

typedef struct {
    uint64_t key;
    uint64_t first, count; /* what it holds, in the owner's units */
    char *bytes;
    size_t capacity;
    uint64_t last_use;
    bool is_filling; /* which may use other slots, but cannot take this one */
} tsr_cache_slot;

typedef struct {
    tsr_cache_slot slots[TSR_CACHE_SLOTS];
    uint64_t uses;
} tsr_cache;

/* That of the scope's thread; it lasts as long as the outermost scope (scope.c). */
tsr_cache *tsr_scope_cache(tsr_scope *sc);
void tsr_cache_release(void *cache);

/* The key's slot, or else an empty one. It is the caller's until the next call, or for as long as
 * it is filling. NULL if all are filling. */
tsr_cache_slot *tsr_cache_find(tsr_scope *sc, uint64_t key);

/* Empties the slot and gives it room for so many bytes, until tsr_cache_filled. */
void tsr_cache_start_filling(tsr_scope *sc, tsr_cache_slot *slot, size_t bytes);
void tsr_cache_filled(tsr_scope *sc, tsr_cache_slot *slot, uint64_t first, uint64_t count);

/* Makes the slot the first to be taken over. Until then it keeps what it holds. */
void tsr_cache_offer(tsr_cache_slot *slot);

#endif
