#include "base/queue.h"
#include "base/lazy.h"

berth_status berth_queue_open(berth_queue *queue, uint32_t end, bool is_descending)
{
    *queue = (berth_queue){BERTH_LAZY_ARRAY(berth_queue_entry, end + 1UL),
                           BERTH_LAZY_ARRAY(uint32_t, end), 0, end, is_descending};
    return queue->entries != NULL && queue->places != NULL ? BERTH_OK : BERTH_OUT_OF_HOST_MEMORY();
}

void berth_queue_close(berth_queue *queue)
{
    BERTH_LAZY_FREE(queue->entries, queue->end + 1UL);
    BERTH_LAZY_FREE(queue->places, queue->end);
}

static bool precedes(const berth_queue *queue, berth_queue_entry a, berth_queue_entry b)
{
    return (a.key != b.key ? a.key < b.key : a.item < b.item) != queue->is_descending;
}

static void set(berth_queue *queue, uint32_t place, berth_queue_entry entry)
{
    queue->entries[place] = entry;
    queue->places[entry.item] = place;
}

static void sift(berth_queue *queue, uint32_t place, berth_queue_entry entry)
{
    for (; place > 1 && precedes(queue, entry, queue->entries[place / 2]); place /= 2) {
        set(queue, place, queue->entries[place / 2]);
    }
    for (uint32_t child = 2 * place; child <= queue->count; place = child, child *= 2) {
        child += child < queue->count &&
                 precedes(queue, queue->entries[child + 1], queue->entries[child]);
        if (!precedes(queue, queue->entries[child], entry)) {
            break;
        }
        set(queue, place, queue->entries[child]);
    }
    set(queue, place, entry);
}

void berth_queue_put(berth_queue *queue, uint32_t item, uint64_t key)
{
    uint32_t place = queue->places[item];
    sift(queue, place != 0 ? place : ++queue->count, (berth_queue_entry){key, item});
}

void berth_queue_remove(berth_queue *queue, uint32_t item)
{
    uint32_t place = queue->places[item];
    if (place != 0) {
        queue->places[item] = 0;
        berth_queue_entry last = queue->entries[queue->count--];
        if (last.item != item) {
            sift(queue, place, last);
        }
    }
}
