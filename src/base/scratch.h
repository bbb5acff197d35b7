/* Arrays that are freed together. Take all that a job needs, and then look at `failed` once. */
#ifndef BERTH_BASE_SCRATCH_H
#define BERTH_BASE_SCRATCH_H
#include "base/heap.h"

/* All zero is empty. */
typedef struct berth_scratch {
    berth_heap heap; /* also for growable arrays, which their owners free */
    struct berth_scratch_block *blocks;
    bool failed;
} berth_scratch;

/* Zeroed, or NULL. */
void *berth_scratch_take(berth_scratch *scratch, size_t count, size_t item_bytes);
#define BERTH_TAKE(scratch, array, count)                                                          \
    ((array) = berth_scratch_take(scratch, count, sizeof(*(array))))

/* Returns from the function if anything could not be taken. */
#define BERTH_TAKEN(scratch)                                                                       \
    do {                                                                                           \
        if ((scratch)->failed) {                                                                   \
            return BERTH_OUT_OF_HOST_MEMORY();                                                     \
        }                                                                                          \
    } while (0)

/* Frees every array, and returns `status`. */
berth_status berth_scratch_free(berth_scratch *scratch, berth_status status);

#endif
