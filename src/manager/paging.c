#include "manager/manager.h"

#include <stdlib.h>

#define DEFAULT_LEAST_BLOCK_BYTES (64 * BERTH_KIB)
#define SMALL_BLOCKS_SHARE 8 /* of the capacity, beyond which small blocks are paged too */
#define FREEING_SHARE 4 /* of the capacity, beyond which an allocation waits for queued frees */
#define STREAM_ID_BITS 10

typedef struct paged_block {
    berth_span span;   /* in no chain */
    berth_users users; /* its own stream too */
    berth_manager *manager;
} paged_block;

static berth_pager_stream pager_stream(const berth_stream *stream)
{
    return stream->id != 0
               ? (berth_pager_stream){stream->opened << STREAM_ID_BITS | stream->id, stream->native}
               : (berth_pager_stream){0};
}

static berth_status split(const berth_manager *manager, const berth_pager *pager,
                          uint64_t capacity_bytes, uint64_t *pool_bytes)
{
    uint64_t pages = pager != NULL ? BERTH_PAGER_LEAST_FRAMES * berth_pager_page_bytes(pager) : 0;
    *pool_bytes = capacity_bytes != 0 ? berth_excess(capacity_bytes, pages) : UINT64_MAX;
    uint64_t least = berth_max(manager->pool.live_bytes, manager->pool.page_bytes);
    if (pager != NULL && *pool_bytes < least) {
        return BERTH_FAIL(
            BERTH_ERR_NO_MEMORY, "a capacity of %s is too small to page in: give at least %s",
            BERTH_SIZE(capacity_bytes), BERTH_SIZE(berth_round_up(pages + least, BERTH_MIB)));
    }
    return BERTH_OK;
}

berth_status berth_paging_split_capacity(const berth_manager *manager, uint64_t capacity_bytes,
                                         uint64_t *pool_bytes)
{
    return split(manager, manager->paging.pager, capacity_bytes, pool_bytes);
}

static berth_status adopt(berth_manager *manager, berth_pager *pager, uint64_t least_block_bytes)
{
    berth_pool *pool = &manager->pool;
    uint64_t pool_bytes = 0;
    if (manager->paging.pager != NULL) {
        return BERTH_FAIL(BERTH_ERR_ARGUMENT, "the manager pages already");
    }
    BERTH_TRY(berth_captures_refuse(manager, "paging"));
    BERTH_TRY(split(manager, pager, manager->options.capacity_bytes, &pool_bytes));
    BERTH_TRY(berth_history_release_idle(manager, 0));
    if (pool->totals.held_bytes > pool_bytes) {
        return BERTH_FAIL(BERTH_ERR_NO_MEMORY,
                          "%s is held already, which leaves no room to page in",
                          BERTH_SIZE(pool->totals.held_bytes));
    }
    pool->past_capacity_bytes = berth_max(pool->past_capacity_bytes, pool->capacity_bytes);
    pool->capacity_bytes = pool_bytes;
    manager->paging.least_block_bytes = least_block_bytes;
    manager->paging.pager = pager;
    manager->most_fast_bytes = berth_min(least_block_bytes - 1, BERTH_MAX_BYTES);
    berth_shortage_review(manager);
    return BERTH_OK;
}

berth_status berth_paging_enable(berth_manager *manager, const berth_paging_options *options)
{
    berth_paging_options own;
    BERTH_TRY(berth_struct_read(&own, sizeof(own), options, "berth_paging_options"));
    BERTH_TRY(berth_flags_check(own.flags, BERTH_PAGING_FOLLOW_SYSTEM, "berth_paging_options"));
    BERTH_TRY(berth_manager_enter(manager));
    berth_manager_options given = manager->options;
    berth_manager_leave(manager, BERTH_OK);
    if (!manager->pool.has_pages || (given.flags & BERTH_MANAGER_CHECK_GUARDS) != 0) {
        return BERTH_FAIL(BERTH_ERR_UNSUPPORTED,
                          "paging needs virtual memory, and checks no guards");
    }
    own.swap_dir = own.swap_dir != NULL ? own.swap_dir : manager->tiers.folder;
    uint64_t quota = (given.flags & BERTH_MANAGER_NO_DISK) != 0 ? 0
                     : given.disk_quota_bytes != 0              ? given.disk_quota_bytes
                                                                : UINT64_MAX;
    berth_pager *pager = NULL;
    BERTH_TRY(berth_pager_open(given.device, &own, given.capacity_bytes, quota, &pager));
    berth_manager_enter_frozen(manager);
    uint64_t least = own.least_block_bytes != 0 ? own.least_block_bytes : DEFAULT_LEAST_BLOCK_BYTES;
    berth_failure failure;
    berth_failure_keep(&failure, berth_manager_leave_frozen(manager, adopt(manager, pager, least)));
    if (manager->paging.pager != pager) {
        berth_pager_close(pager);
    }
    return failure.status == BERTH_OK ? BERTH_OK : berth_failure_raise(&failure);
}

void berth_paging_close(berth_manager *manager)
{
    size_t cursor = 0;
    for (berth_span *block = berth_paging_next(manager, &cursor); block != NULL;
         block = berth_paging_next(manager, &cursor)) {
        berth_heap_free(&manager->heap, block, sizeof(paged_block));
    }
    berth_map_free(&manager->paging.blocks, &manager->heap);
    /* Memory that work may still be using is better lost than freed. */
    if (!manager->pool.has_lost_work) {
        berth_pager_close(manager->paging.pager);
    }
}

void berth_paging_follow_pool(berth_manager *manager)
{
    berth_paging *paging = &manager->paging;
    while (paging->pager != NULL && paging->unpaged_bytes != manager->pool.totals.held_bytes) {
        uint64_t bytes = paging->unpaged_bytes = manager->pool.totals.held_bytes;
        berth_lock_give(&manager->pool.lock);
        berth_pager_set_unpaged(paging->pager, bytes); /* or the next paged block says why not */
        berth_lock_take(&manager->pool.lock);
        paging->unpaged_bytes = bytes;
    }
}

bool berth_paging_takes(const berth_manager *manager, uint64_t bytes,
                        const berth_alloc_options *options)
{
    const berth_paging *paging = &manager->paging;
    if (paging->pager == NULL || (options->flags & BERTH_ALLOC_COMMUNICATION) != 0 ||
        berth_sleep_dormitory(manager, options->tag) != NULL) {
        return false;
    }
    uint64_t share = berth_pager_capacity(paging->pager) / SMALL_BLOCKS_SHARE;
    return bytes >= paging->least_block_bytes || (manager->pool.totals.held_bytes >= share &&
                                                  2 * (manager->pool.live_bytes + bytes) >= share);
}

berth_span *berth_paging_find(const berth_manager *manager, uint64_t address)
{
    const uint64_t *found = address != 0 ? berth_map_find(&manager->paging.blocks, address) : NULL;
    return found != NULL ? berth_pointer(*found) : NULL;
}

berth_span *berth_paging_next(const berth_manager *manager, size_t *cursor)
{
    const berth_map *blocks = &manager->paging.blocks;
    while (*cursor < blocks->room) {
        const berth_map_entry *entry = &blocks->entries[(*cursor)++];
        if (entry->key != 0) {
            return berth_pointer(entry->value);
        }
    }
    return NULL;
}

static void publish(berth_manager *manager, paged_block *block, berth_stream *stream,
                    uint64_t alignment)
{
    berth_paging *paging = &manager->paging;
    berth_stats *totals = &manager->pool.totals;
    berth_map_put(&paging->blocks, block->span.address, berth_address(block));
    berth_users_add(&block->users, stream->id);
    paging->allocs++;
    paging->live_bytes += block->span.bytes;
    totals->peak_live_bytes =
        berth_max(totals->peak_live_bytes, paging->live_bytes + manager->pool.live_bytes);
    berth_tags_count_alloc(manager, &block->span);
    berth_events_send_block(manager, BERTH_EVENT_ALLOC, &block->span, stream, alignment);
}

/* A host that ran far ahead of its streams would fill the disk with blocks that it has freed.
 * Unlocks. */
static berth_status await_frees(berth_manager *manager, uint64_t bytes)
{
    const berth_paging *paging = &manager->paging;
    uint64_t capacity = berth_pager_capacity(paging->pager);
    uint64_t freeing = paging->freeing_bytes;
    return freeing > capacity / FREEING_SHARE && paging->live_bytes + freeing + bytes > capacity
               ? berth_pool_sync(&manager->pool)
               : BERTH_OK;
}

static berth_status alloc(berth_manager *manager, berth_pager_request request, uint64_t bytes,
                          const berth_alloc_options *options, void **out)
{
    berth_paging *paging = &manager->paging;
    berth_stream *stream = options->stream;
    BERTH_TRY(berth_manager_resolve(manager, &stream));
    BERTH_TRY(berth_tags_check(manager, options->tag));
    if (bytes > BERTH_MAX_BYTES) {
        berth_shortage_refuse_if_hopeless(manager, bytes);
        return berth_report_shortage(manager, stream, bytes);
    }
    BERTH_TRY(await_frees(manager, bytes));
    BERTH_TRY(berth_map_reserve(&paging->blocks, &manager->heap,
                                paging->blocks.count + paging->blocks_promised + 1));
    paged_block *block = berth_heap_alloc(&manager->heap, sizeof(*block));
    if (block == NULL) {
        return BERTH_OUT_OF_HOST_MEMORY();
    }
    /* No other block is on the pages of a file. */
    uint64_t unit =
        (request.path != NULL ? berth_pager_page_bytes : berth_pager_grain)(paging->pager);
    request.bytes = berth_round_up(berth_max(bytes + manager->options.tail_bytes, 1), unit);
    request.alignment = berth_max(options->alignment, unit);
    request.stream = pager_stream(stream);
    *block = (paged_block){{.bytes = request.bytes,
                            .requested = bytes,
                            .kind = berth_kind(BERTH_SPAN_MARKED, stream->id),
                            .mark = {(uint16_t)options->tag, BERTH_OWNER_CALLER}},
                           .manager = manager};
    paging->blocks_promised++;
    berth_lock_give(&manager->pool.lock);
    berth_status status = berth_pager_alloc(paging->pager, &request, &block->span.address);
    berth_lock_take(&manager->pool.lock);
    paging->blocks_promised--;
    if (status != BERTH_OK) {
        berth_heap_free(&manager->heap, block, sizeof(*block));
        return status == BERTH_ERR_NO_MEMORY ? berth_report_shortage(manager, stream, bytes)
                                             : status;
    }
    publish(manager, block, stream, options->alignment);
    *out = berth_pointer(block->span.address);
    return BERTH_OK;
}

berth_status berth_paging_alloc(berth_manager *manager, uint64_t bytes,
                                const berth_alloc_options *options, void **out)
{
    return alloc(manager, (berth_pager_request){0}, bytes, options, out);
}

static berth_status find_pager(berth_manager *manager, berth_pager **pager)
{
    BERTH_REQUIRE(manager);
    *pager = manager->paging.pager;
    return *pager != NULL ? BERTH_OK
                          : BERTH_FAIL(BERTH_ERR_ARGUMENT, "this needs berth_paging_enable()");
}

berth_status berth_alloc_from_file(berth_manager *manager, const char *path, uint64_t offset,
                                   uint64_t bytes, const berth_alloc_options *options, void **out)
{
    BERTH_REQUIRE(path);
    BERTH_REQUIRE(out);
    berth_pager *pager = NULL;
    berth_alloc_options own;
    BERTH_TRY(find_pager(manager, &pager));
    BERTH_TRY(berth_alloc_options_read(&own, options));
    if (offset % BERTH_SECTOR != 0) {
        return BERTH_FAIL(BERTH_ERR_ARGUMENT, "the offset %" PRIu64 " is no multiple of %d", offset,
                          BERTH_SECTOR);
    }
    char *copy = strdup(path); /* which may itself be in paged memory */
    berth_status status = copy != NULL ? berth_manager_enter(manager) : BERTH_OUT_OF_HOST_MEMORY();
    if (status == BERTH_OK) {
        berth_pager_request request = {.path = copy, .file_offset = offset, .file_bytes = bytes};
        status = berth_manager_leave(
            manager, berth_paging_takes(manager, UINT64_MAX, &own)
                         ? alloc(manager, request, bytes, &own, out)
                         : BERTH_FAIL(BERTH_ERR_ARGUMENT, "a file's block is paged, so it is not "
                                                          "for communication, and cannot sleep"));
    }
    free(copy);
    return status;
}

void berth_paging_note_use(berth_manager *manager, berth_span *block, berth_stream *stream)
{
    berth_users_add(&((paged_block *)block)->users, stream->id);
    if (stream->id != 0 && stream->id != berth_span_stream_id(block)) {
        berth_events_send_block(manager, BERTH_EVENT_USE, block, stream, 0);
    }
}

/* Gives a stream that is ordered after all work on the block: one of its own, or else the host. */
static berth_status gather_users(berth_pool *pool, berth_users users, berth_stream **last)
{
    *last = berth_pool_host(pool);
    BERTH_EACH_USER(id, &users) {
        *last = (*last)->id == 0 && pool->streams[id]->phase == BERTH_STREAM_OPEN
                    ? pool->streams[id]
                    : *last;
    }
    BERTH_EACH_USER(id, &users) {
        BERTH_TRY(berth_order_catch_up(*last, pool->streams[id]));
    }
    return BERTH_OK;
}

static void free_when_done(void *argument)
{
    paged_block *block = argument;
    berth_manager *manager = block->manager;
    berth_pager_free(manager->paging.pager, block->span.address, (berth_pager_stream){0});
    manager->paging.freeing_bytes -= block->span.bytes;
    berth_heap_free(&manager->heap, block, sizeof(*block));
}

/* On the host, the block's pages stay until its stream gets to the free. */
static berth_status give_back(berth_manager *manager, paged_block *block)
{
    berth_pool *pool = &manager->pool;
    berth_stream *last = NULL;
    BERTH_TRY(berth_manager_settle_host(manager));
    BERTH_TRY(gather_users(pool, block->users, &last));
    if (last->id != 0 && berth_device_is_host(pool->device)) {
        uint64_t bytes = block->span.bytes;
        manager->paging.freeing_bytes += bytes;
        berth_status status = BERTH_POOL_CALL(pool, call, last->native, free_when_done, block);
        manager->paging.freeing_bytes -= status != BERTH_OK ? bytes : 0;
        return status;
    }
    berth_pager_stream stream = pager_stream(last);
    berth_lock_give(&pool->lock);
    BERTH_TRY(berth_pool_relock(
        pool, berth_pager_free(manager->paging.pager, block->span.address, stream)));
    berth_heap_free(&manager->heap, block, sizeof(*block));
    return BERTH_OK;
}

/* The block is unlisted first, since another thread may get its address as soon as it is back. */
berth_status berth_paging_free(berth_manager *manager, uint64_t address)
{
    berth_paging *paging = &manager->paging;
    if (berth_paging_find(manager, address) == NULL) {
        return BERTH_FAIL(BERTH_ERR_ADDRESS, "%p does not start a paged block that is live",
                          berth_pointer(address));
    }
    paged_block *block = berth_pointer(berth_map_remove(&paging->blocks, address));
    berth_stream *stream = berth_span_stream(&manager->pool, &block->span);
    paging->frees++;
    paging->live_bytes -= block->span.bytes;
    berth_tags_count_free(manager, &block->span);
    berth_events_send_block(manager, BERTH_EVENT_FREE, &block->span, stream, 0);
    paging->blocks_promised++;
    berth_status status = give_back(manager, block);
    paging->blocks_promised--;
    if (status != BERTH_OK) {
        publish(manager, block, stream, 0);
    }
    return status;
}

berth_status berth_announce(berth_manager *manager, const berth_operand *operands, size_t count,
                            const berth_announce_options *options, berth_announcement *out)
{
    BERTH_REQUIRE(manager);
    BERTH_REQUIRE(out);
    if (count != 0) {
        BERTH_REQUIRE(operands);
    }
    berth_announce_options own;
    BERTH_TRY(berth_struct_read(&own, sizeof(own), options, "berth_announce_options"));
    BERTH_TRY(berth_flags_check(own.flags, BERTH_ANNOUNCE_PIN, "berth_announce_options"));
    berth_pager *pager = manager->paging.pager;
    berth_pager_stream stream = {0};
    if (own.stream != NULL) {
        BERTH_TRY(berth_manager_enter(manager));
        berth_status status = berth_manager_resolve(manager, &own.stream);
        stream = pager_stream(own.stream);
        BERTH_TRY(berth_manager_leave(manager, status));
    }
    if (pager == NULL) {
        *out = 0;
        return BERTH_OK;
    }
    return berth_pager_announce(pager, operands, count, &own, stream, out);
}

berth_status berth_announce_end(berth_manager *manager, berth_announcement announcement)
{
    berth_pager *pager = NULL;
    if (announcement == 0) {
        return BERTH_OK;
    }
    BERTH_TRY(find_pager(manager, &pager));
    return berth_pager_end(pager, announcement);
}

berth_status berth_paging_zero(berth_manager *manager, void *address, uint64_t bytes)
{
    berth_pager *pager = NULL;
    BERTH_TRY(find_pager(manager, &pager));
    if (!berth_pager_covers(pager, berth_address(address))) {
        return BERTH_FAIL(BERTH_ERR_ADDRESS, "%p is in no paged block", address);
    }
    return berth_pager_zero(pager, berth_address(address), bytes);
}

berth_status berth_paging_evict(berth_manager *manager, uint64_t keep_bytes)
{
    berth_pager *pager = NULL;
    BERTH_TRY(find_pager(manager, &pager));
    return berth_pager_evict(pager, keep_bytes);
}

berth_status berth_paging_give_way(berth_manager *manager, uint64_t bytes)
{
    berth_pager *pager = NULL;
    BERTH_TRY(find_pager(manager, &pager));
    return berth_pager_give_way(pager, bytes);
}

berth_status berth_manager_get_paging_stats(berth_manager *manager, berth_paging_stats *stats)
{
    BERTH_REQUIRE(manager);
    BERTH_REQUIRE(stats);
    berth_paging_stats now = berth_pager_stats(manager->paging.pager, false);
    return berth_struct_write(stats, &now, sizeof(now), "berth_paging_stats");
}
