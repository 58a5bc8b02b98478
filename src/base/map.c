/* Open addressing with linear probing, at most half full. */
#include "base/map.h"

struct tsr_map_slot {
    tsr_bytes key; /* NULL where the slot is free */
    uint64_t hash; /* which spares a look at most keys, each elsewhere in memory */
    size_t value;
};

static uint64_t hash_of(const tsr_map *map, tsr_bytes key)
{
    return tsr_hash(map->seed, key.at, key.size);
}

static struct tsr_map_slot *probe(const tsr_map *map, tsr_bytes key, uint64_t hash)
{
    for (size_t i = hash;; i++) {
        struct tsr_map_slot *slot = &map->slots[i & (map->capacity - 1)];
        if (!slot->key.at || (slot->hash == hash && tsr_bytes_equal(slot->key, key)))
            return slot;
    }
}

size_t tsr_map_get(const tsr_map *map, tsr_bytes key)
{
    const struct tsr_map_slot *slot = map->count ? probe(map, key, hash_of(map, key)) : NULL;
    return slot && slot->key.at ? slot->value : TSR_ABSENT;
}

void tsr_map_reserve(tsr_scope *sc, tsr_map *map, size_t count)
{
    if (count <= map->capacity / 2)
        return;
    tsr_map old = *map;
    size_t capacity = 16;
    while (capacity / 2 < count && capacity < SIZE_MAX / 2)
        capacity *= 2;
    map->slots = TSR_ARRAY(sc, struct tsr_map_slot, capacity);
    map->capacity = capacity;
    if (!old.count) /* the author of a file cannot aim collisions at an address */
        map->seed = (uintptr_t)map->slots;
    for (size_t i = 0; i < old.capacity; i++)
        if (old.slots[i].key.at)
            *probe(map, old.slots[i].key, old.slots[i].hash) = old.slots[i];
}

size_t tsr_map_add(tsr_scope *sc, tsr_map *map, tsr_bytes key, size_t value)
{
    tsr_map_reserve(sc, map, map->count + 1);
    uint64_t hash = hash_of(map, key);
    struct tsr_map_slot *slot = probe(map, key, hash);
    if (!slot->key.at) {
        *slot = (struct tsr_map_slot){key, hash, value};
        map->count++;
    }
    return slot->value;
}
