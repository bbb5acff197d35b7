/* Paged blocks, as the manager sees them: their tags, streams and events. The pager has their
 * addresses and pages. Called with the lock held, and marked as in pool.h. */
#ifndef BERTH_MANAGER_PAGING_H
#define BERTH_MANAGER_PAGING_H
#include "page/pager.h"
#include "pool/pool.h"

typedef struct berth_paging {
    _Atomic(berth_pager *) pager; /* NULL until paging is enabled */
    berth_map blocks;             /* by address */
    size_t blocks_promised;       /* room in that map, for allocations in progress */
    uint64_t least_block_bytes;
    uint64_t live_bytes, allocs, frees;
    _Atomic(uint64_t)
        freeing_bytes;      /* on the host: of blocks whose streams have yet to free them */
    uint64_t unpaged_bytes; /* as the pager was last told */
} berth_paging;

/* Whether a caller's block with these options is paged. */
bool berth_paging_takes(const berth_manager *manager, uint64_t bytes,
                        const berth_alloc_options *options);
/* Unlocks. */
berth_status berth_paging_alloc(berth_manager *manager, uint64_t bytes,
                                const berth_alloc_options *options, void **out);
/* The paged block that starts there, or NULL. */
berth_span *berth_paging_find(const berth_manager *manager, uint64_t address);
/* Visits every paged block: `*cursor` is 0 for the first. NULL after the last. */
berth_span *berth_paging_next(const berth_manager *manager, size_t *cursor);
void berth_paging_note_use(berth_manager *manager, berth_span *block, berth_stream *stream);
/* Unlocks. */
berth_status berth_paging_free(berth_manager *manager, uint64_t address);
/* Has the pages give way to what the pool now holds. Unlocks. */
void berth_paging_follow_pool(berth_manager *manager);
/* The part of a capacity that the pool may use. Fails if that leaves the pages too little. */
berth_status berth_paging_split_capacity(const berth_manager *manager, uint64_t capacity_bytes,
                                         uint64_t *pool_bytes);
/* Needs no lock. It follows the pool's close, which waits for the streams. */
void berth_paging_close(berth_manager *manager);

#endif
