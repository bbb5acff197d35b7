#include "base/heap.h"

#include <stdlib.h>
#include <string.h>

void *berth_heap_alloc(berth_heap *heap, size_t bytes)
{
    void *memory = NULL;
    if (heap->source.alloc == NULL) {
        memory = calloc(1, bytes);
    } else {
        memory = heap->source.alloc(heap->source.user, bytes);
        if (memory != NULL) {
            memset(memory, 0, bytes);
        }
    }
    if (memory != NULL) {
        atomic_fetch_add_explicit(&heap->bytes, bytes, memory_order_relaxed);
    }
    return memory;
}

void berth_heap_free(berth_heap *heap, void *memory, size_t bytes)
{
    if (memory == NULL) {
        return;
    }
    atomic_fetch_sub_explicit(&heap->bytes, bytes, memory_order_relaxed);
    if (heap->source.alloc == NULL) {
        free(memory);
    } else {
        heap->source.free(heap->source.user, memory, bytes);
    }
}

berth_status berth_heap_grow(berth_heap *heap, void *items, size_t *room, size_t count,
                             size_t item_bytes)
{
    if (count <= *room) {
        return BERTH_OK;
    }
    size_t new_room = berth_max(count, berth_max(8, *room * 2));
    void *grown =
        new_room <= SIZE_MAX / item_bytes ? berth_heap_alloc(heap, new_room * item_bytes) : NULL;
    if (grown == NULL) {
        return BERTH_OUT_OF_HOST_MEMORY();
    }
    void *old = NULL;
    memcpy(&old, items, sizeof(old));
    if (old != NULL) {
        memcpy(grown, old, *room * item_bytes);
        berth_heap_free(heap, old, *room * item_bytes);
    }
    memcpy(items, &grown, sizeof(grown));
    *room = new_room;
    return BERTH_OK;
}
