/* A hash map from nonzero 64-bit keys to 64-bit values. All zero is empty. */
#ifndef BERTH_BASE_MAP_H
#define BERTH_BASE_MAP_H
#include "base/heap.h"

typedef struct berth_map_entry {
    uint64_t key, value;
} berth_map_entry;

typedef struct berth_map {
    berth_map_entry *entries;
    size_t count, room;
} berth_map;

/* Makes room for `count` entries in all, so that putting them cannot fail. */
berth_status berth_map_reserve(berth_map *map, berth_heap *heap, size_t count);

/* Adds or replaces. A new key needs reserved room. */
void berth_map_put(berth_map *map, uint64_t key, uint64_t value);

/* NULL if the key is absent. The pointer holds until the map changes. */
uint64_t *berth_map_find(const berth_map *map, uint64_t key);

/* The key must be present. Returns its value. */
uint64_t berth_map_remove(berth_map *map, uint64_t key);

void berth_map_free(berth_map *map, berth_heap *heap);

#endif
