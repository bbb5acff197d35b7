/* A priority queue of small numbers, from which any can be removed. It never allocates once it is
 * open, so a signal handler may use it. Operations take O(log n). */
#ifndef BERTH_BASE_QUEUE_H
#define BERTH_BASE_QUEUE_H
#include "base/common.h"

typedef struct berth_queue_entry {
    uint64_t key;
    uint32_t item;
} berth_queue_entry;

typedef struct berth_queue {
    berth_queue_entry *entries; /* a binary heap, from index 1 */
    uint32_t *places;           /* by item; 0 if it is not queued */
    uint32_t count, end;
    bool is_descending; /* the largest key is first, and among equals the largest item */
} berth_queue;

/* For the items below `end`. Close follows even a failed open. */
berth_status berth_queue_open(berth_queue *queue, uint32_t end, bool is_descending);
void berth_queue_close(berth_queue *queue);
/* Adds the item, or changes its key. */
void berth_queue_put(berth_queue *queue, uint32_t item, uint64_t key);
/* An item that is not queued is ignored. */
void berth_queue_remove(berth_queue *queue, uint32_t item);

/* NULL if the queue is empty. */
static inline const berth_queue_entry *berth_queue_first(const berth_queue *queue)
{
    return queue->count != 0 ? &queue->entries[1] : NULL;
}

static inline bool berth_queue_has(const berth_queue *queue, uint32_t item)
{
    return queue->places[item] != 0;
}

#endif
