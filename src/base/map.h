/* A hash table from byte strings to numbers, usually indices into an array. A zeroed map is empty.
 * Keys are borrowed. */
#ifndef TSR_BASE_MAP_H
#define TSR_BASE_MAP_H

#include "base/bytes.h"

#define TSR_ABSENT SIZE_MAX

typedef struct {
    struct tsr_map_slot *slots;
    size_t count, capacity;
    uint64_t seed;
} tsr_map;

/* The key's value, or TSR_ABSENT. */
size_t tsr_map_get(const tsr_map *map, tsr_bytes key);

/* Makes room for `count` keys in all, so that no outgrown tables are left in the scope. */
void tsr_map_reserve(tsr_scope *sc, tsr_map *map, size_t count);

/* Adds the key unless it is there, and returns its value either way. */
size_t tsr_map_add(tsr_scope *sc, tsr_map *map, tsr_bytes key, size_t value);

/* Adds the key unless it is there, numbered in order of arrival, and returns whether it was new. */
static inline bool tsr_map_enter(tsr_scope *sc, tsr_map *map, tsr_bytes key)
{
    size_t known = map->count;
    tsr_map_add(sc, map, key, known);
    return map->count > known;
}

#endif
