/* Its owner seldom knows when a buffer is done with, so one counts as such once others have had a
 * few turns. A limit in bytes could instead make two that are read side by side push each other
 * out. */
#include "base/cache.h"

#include <stdlib.h>

enum { STALE_AFTER_USES = 4 * TSR_CACHE_SLOTS };

void tsr_cache_release(void *cache)
{
    for (size_t i = 0; i < TSR_CACHE_SLOTS; i++)
        free(((tsr_cache *)cache)->slots[i].bytes);
}

tsr_cache_slot *tsr_cache_find(tsr_scope *sc, uint64_t key)
{
    tsr_cache *cache = tsr_scope_cache(sc);
    tsr_cache_slot *found = NULL;
    for (tsr_cache_slot *slot = cache->slots; slot < cache->slots + TSR_CACHE_SLOTS; slot++) {
        if (slot->is_filling)
            continue;
        if (!found || slot->key == key || (found->key != key && slot->last_use < found->last_use))
            found = slot;
    }
    if (!found)
        return NULL;
    found->count = found->key == key ? found->count : 0;
    found->key = key;
    found->last_use = ++cache->uses;
    return found;
}

static void swap_buffers(tsr_cache_slot *a, tsr_cache_slot *b)
{
    tsr_cache_slot old = *a;
    a->bytes = b->bytes;
    a->capacity = b->capacity;
    b->bytes = old.bytes;
    b->capacity = old.capacity;
}

/* Fresh pages cost more than filling them does, so a stale buffer that fits is taken over. */
void tsr_cache_start_filling(tsr_scope *sc, tsr_cache_slot *slot, size_t bytes)
{
    tsr_cache *cache = tsr_scope_cache(sc);
    slot->count = 0;
    slot->is_filling = true;
    for (tsr_cache_slot *other = cache->slots; other < cache->slots + TSR_CACHE_SLOTS; other++) {
        if (other->is_filling ||
            (other->last_use && cache->uses - other->last_use < STALE_AFTER_USES))
            continue;
        if (slot->capacity < bytes && other->capacity >= bytes)
            swap_buffers(slot, other);
        free(other->bytes);
        *other = (tsr_cache_slot){0};
    }
    if (slot->capacity >= bytes)
        return;
    free(slot->bytes);
    slot->bytes = malloc(bytes);
    slot->capacity = slot->bytes ? bytes : 0;
    if (!slot->bytes)
        tsr_out_of_memory(sc);
}

void tsr_cache_filled(tsr_scope *sc, tsr_cache_slot *slot, uint64_t first, uint64_t count)
{
    slot->first = first;
    slot->count = count;
    slot->last_use = ++tsr_scope_cache(sc)->uses;
    slot->is_filling = false;
}

void tsr_cache_offer(tsr_cache_slot *slot)
{
    slot->last_use = 0;
}
