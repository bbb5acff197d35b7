/* Linear probing, at most half full. */
#include "base/map.h"

static size_t home(const berth_map *map, uint64_t key)
{
    return berth_hash(key) >> (64 - __builtin_ctzll(map->room));
}

/* The entry with this key, or the empty one where it belongs. */
static berth_map_entry *probe(const berth_map *map, uint64_t key)
{
    size_t at = home(map, key);
    while (map->entries[at].key != 0 && map->entries[at].key != key) {
        at = (at + 1) & (map->room - 1);
    }
    return &map->entries[at];
}

berth_status berth_map_reserve(berth_map *map, berth_heap *heap, size_t count)
{
    if (count * 2 <= map->room) {
        return BERTH_OK;
    }
    berth_map grown = {.room = 16, .count = map->count};
    while (grown.room < count * 2) {
        grown.room *= 2;
    }
    grown.entries = berth_heap_alloc(heap, grown.room * sizeof(berth_map_entry));
    if (grown.entries == NULL) {
        return BERTH_OUT_OF_HOST_MEMORY();
    }
    for (size_t i = 0; i < map->room; i++) {
        if (map->entries[i].key != 0) {
            *probe(&grown, map->entries[i].key) = map->entries[i];
        }
    }
    berth_map_free(map, heap);
    *map = grown;
    return BERTH_OK;
}

void berth_map_put(berth_map *map, uint64_t key, uint64_t value)
{
    BERTH_ASSERT(key != 0);
    berth_map_entry *entry = probe(map, key);
    map->count += entry->key == 0;
    BERTH_ASSERT(map->count * 2 <= map->room);
    *entry = (berth_map_entry){key, value};
}

uint64_t *berth_map_find(const berth_map *map, uint64_t key)
{
    berth_map_entry *entry = map->count == 0 ? NULL : probe(map, key);
    return entry == NULL || entry->key == 0 ? NULL : &entry->value;
}

uint64_t berth_map_remove(berth_map *map, uint64_t key)
{
    size_t mask = map->room - 1;
    size_t gap = (size_t)(probe(map, key) - map->entries);
    BERTH_ASSERT(map->entries[gap].key == key);
    uint64_t value = map->entries[gap].value;
    /* Pull back each later entry whose search would otherwise end at the gap. */
    for (size_t at = (gap + 1) & mask; map->entries[at].key != 0; at = (at + 1) & mask) {
        if (((at - home(map, map->entries[at].key)) & mask) >= ((at - gap) & mask)) {
            map->entries[gap] = map->entries[at];
            gap = at;
        }
    }
    map->entries[gap].key = 0;
    map->count--;
    return value;
}

void berth_map_free(berth_map *map, berth_heap *heap)
{
    berth_heap_free(heap, map->entries, map->room * sizeof(berth_map_entry));
    *map = (berth_map){0};
}
