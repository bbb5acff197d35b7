/* Statistics, the walk over blocks, and the checker. */
#include "manager/manager.h"

#include <stdlib.h>

berth_status berth_manager_get_stats(berth_manager *manager, berth_stats *stats)
{
    BERTH_REQUIRE(stats);
    BERTH_TRY(berth_manager_enter(manager));
    const berth_pool *pool = &manager->pool;
    berth_stats now = pool->totals;
    const berth_paging *paging = &manager->paging;
    now.live_bytes = pool->live_bytes + paging->live_bytes;
    now.peak_live_bytes =
        berth_max(berth_max(now.peak_live_bytes, now.live_bytes), pool->recent_peak_bytes);
    now.capacity_bytes = manager->options.capacity_bytes;
    now.live_blocks = berth_blocks_count(pool) + paging->blocks.count;
    now.tags = manager->tags.count;
    now.metadata_bytes = atomic_load_explicit(&manager->heap.bytes, memory_order_relaxed);
    now.scopes = manager->scopes.count;
    now.captured_bytes = manager->captures.graphs.chunk_bytes;
    now.captured_idle_bytes = now.captured_bytes - manager->captures.graphs.live_bytes;
    now.registered_bytes = pool->apart_bytes;
    now.open_captures = manager->captures.open.count;
    now.allocs = pool->allocs + paging->allocs;
    now.frees = pool->frees + paging->frees;
    berth_manager_leave(manager, BERTH_OK);
    if (paging->pager != NULL) {
        now.held_bytes += berth_pager_stats(paging->pager, false).resident_bytes;
        now.peak_held_bytes = berth_max(now.peak_held_bytes, berth_pager_peak_held(paging->pager));
    }
    return berth_struct_write(stats, &now, sizeof(now), "berth_stats");
}

berth_status berth_manager_reset_peaks(berth_manager *manager)
{
    BERTH_TRY(berth_manager_enter(manager));
    berth_pool *pool = &manager->pool;
    berth_history_fold(manager);
    pool->totals.peak_live_bytes = pool->live_bytes + manager->paging.live_bytes;
    pool->totals.peak_held_bytes = pool->totals.held_bytes;
    for (size_t i = 0; i < manager->tags.count; i++) {
        manager->tags.items[i].peak_live_bytes = manager->tags.items[i].live_bytes;
    }
    berth_manager_leave(manager, BERTH_OK);
    berth_pager_stats(manager->paging.pager, true);
    return BERTH_OK;
}

static berth_block describe(const berth_manager *manager, const berth_span *block)
{
    return (berth_block){
        .struct_size = sizeof(berth_block),
        .address = berth_pointer(block->address),
        .requested_bytes = block->requested,
        .bytes = block->bytes,
        .stream = berth_stream_public(berth_span_stream(&manager->pool, block)),
        .tag_name = berth_tags_name(manager, berth_block_tag(block)),
        .tag = berth_block_tag(block),
    };
}

static berth_status find_any(const berth_manager *manager, uint64_t address, berth_block *found)
{
    const berth_cut *cut = berth_captured_find(manager, address);
    if (cut != NULL) {
        *found = berth_captured_describe(manager, cut);
    } else if (!berth_registered_describe(manager, address, found)) {
        berth_span *span = berth_paging_find(manager, address);
        BERTH_TRY(span != NULL ? BERTH_OK : berth_blocks_find(&manager->pool, address, &span));
        *found = describe(manager, span);
    }
    return BERTH_OK;
}

berth_status berth_manager_get_block(berth_manager *manager, const void *address,
                                     berth_block *block)
{
    BERTH_REQUIRE(block);
    BERTH_TRY(berth_manager_enter(manager));
    berth_block found;
    berth_status status = find_any(manager, berth_address(address), &found);
    if (status == BERTH_OK) {
        status = berth_struct_write(block, &found, sizeof(found), "berth_block");
    }
    return berth_manager_leave(manager, status);
}

static int by_address(const void *a, const void *b)
{
    return berth_compare(berth_address(((const berth_block *)a)->address),
                         berth_address(((const berth_block *)b)->address));
}

const berth_span *berth_manager_next_block(const berth_manager *manager, berth_block_cursor *cursor)
{
    if (cursor->paged == 0 &&
        (cursor->block = berth_blocks_next(&manager->pool, cursor->block)) != NULL) {
        return cursor->block;
    }
    return berth_paging_next(manager, &cursor->paged);
}

berth_status berth_manager_list_blocks(berth_manager *manager, berth_block_list *list)
{
    const berth_pool *pool = &manager->pool;
    BERTH_TRY(BERTH_ARRAY_RESERVE(&manager->heap, list,
                                  berth_blocks_count(pool) + manager->paging.blocks.count));
    BERTH_EACH_BLOCK(block, manager) {
        list->items[list->count++] = describe(manager, block);
    }
    if (list->count > 1) {
        qsort(list->items, list->count, sizeof(berth_block), by_address);
    }
    return BERTH_OK;
}

berth_status berth_manager_walk(berth_manager *manager, berth_block_fn *visit, void *user)
{
    BERTH_REQUIRE(visit);
    BERTH_TRY(berth_manager_enter(manager));
    berth_block_list live = {0};
    return berth_manager_visit(manager, berth_manager_list_blocks(manager, &live), &live, visit,
                               user);
}

berth_status berth_manager_visit(berth_manager *manager, berth_status status,
                                 berth_block_list *list, berth_block_fn *visit, void *user)
{
    berth_manager_leave(manager, BERTH_OK);
    size_t visited = 0;
    while (status == BERTH_OK && visited < list->count && visit(user, &list->items[visited])) {
        visited++;
    }
    BERTH_ARRAY_FREE(&manager->heap, list);
    return status;
}

/* Takes each tagged block off its tag's figures, which must then be zero, and puts it back. */
static berth_status check_tags(berth_manager *manager)
{
    BERTH_EACH_BLOCK(block, manager) {
        berth_tags_count_free(manager, block);
    }
    berth_status status = BERTH_OK;
    for (size_t i = 0; i < manager->tags.count; i++) {
        const berth_tag_stats *tag = &manager->tags.items[i];
        if (tag->live_bytes != 0 || tag->live_blocks != 0) {
            status =
                BERTH_FAIL(BERTH_ERR_INVARIANT,
                           "the figures of tag '%.60s' are not those of its blocks", tag->name);
        }
    }
    BERTH_EACH_BLOCK(block, manager) {
        berth_tags_count_alloc(manager, block);
    }
    return status;
}

berth_status berth_manager_check(berth_manager *manager)
{
    BERTH_TRY(berth_manager_enter(manager));
    berth_manager_begin_slow(manager);
    berth_status status = berth_pool_check(&manager->pool);
    if (status == BERTH_OK) {
        status = check_tags(manager);
    }
    if (status == BERTH_OK) {
        status = berth_buffers_check(&manager->buffers);
    }
    if (status == BERTH_OK) {
        status = berth_graph_pools_check(&manager->captures.graphs);
    }
    BERTH_TRY(berth_manager_leave(manager, berth_manager_end_slow(manager, status)));
    return manager->paging.pager != NULL ? berth_pager_check(manager->paging.pager) : BERTH_OK;
}
