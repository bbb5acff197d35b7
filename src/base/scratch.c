#include "base/scratch.h"

typedef struct berth_scratch_block {
    struct berth_scratch_block *next;
    size_t bytes;
} block;

void *berth_scratch_take(berth_scratch *scratch, size_t count, size_t item_bytes)
{
    size_t bytes = sizeof(block) + count * item_bytes;
    block *taken =
        count < SIZE_MAX / 2 / item_bytes ? berth_heap_alloc(&scratch->heap, bytes) : NULL;
    if (taken == NULL) {
        scratch->failed = true;
        return NULL;
    }
    *taken = (block){scratch->blocks, bytes};
    scratch->blocks = taken;
    return taken + 1;
}

berth_status berth_scratch_free(berth_scratch *scratch, berth_status status)
{
    while (scratch->blocks != NULL) {
        block *taken = scratch->blocks;
        scratch->blocks = taken->next;
        berth_heap_free(&scratch->heap, taken, taken->bytes);
    }
    return status;
}
