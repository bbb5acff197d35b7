/* Host memory for the library's own records: counted, and replaceable by the caller. */
#ifndef BERTH_BASE_HEAP_H
#define BERTH_BASE_HEAP_H
#include "base/common.h"

#include <stdatomic.h>

/* All zero is a heap over malloc. */
typedef struct berth_heap {
    berth_host_allocator source;
    atomic_size_t bytes;
} berth_heap;

/* Zeroed memory, or NULL. */
void *berth_heap_alloc(berth_heap *heap, size_t bytes);
void berth_heap_free(berth_heap *heap, void *memory, size_t bytes);

/* Grows the array that `*items` points to, zeroing what is new, until it has room for `count`. */
berth_status berth_heap_grow(berth_heap *heap, void *items, size_t *room, size_t count,
                             size_t item_bytes);

/* A growable array of `type`. All zero is empty. */
#define BERTH_ARRAY(type)                                                                          \
    struct {                                                                                       \
        __typeof__(type) *items;                                                                   \
        size_t count, room;                                                                        \
    }

#define BERTH_ARRAY_RESERVE(heap, array, wanted)                                                   \
    berth_heap_grow(heap, &(array)->items, &(array)->room, wanted, sizeof(*(array)->items))

#define BERTH_ARRAY_FREE(heap, array)                                                              \
    berth_heap_free(heap, (array)->items, (array)->room * sizeof(*(array)->items))

#endif
