/* Freeing blocks, and noting the streams that use them. */
#include "manager/manager.h"
#include "pool/loan.h"

static berth_status fence_vanishing_streams(berth_manager *manager, uint64_t address)
{
    berth_pool *pool = &manager->pool;
    berth_span *block = NULL;
    BERTH_TRY(berth_manager_settle_host(manager));
    BERTH_TRY(berth_blocks_find(pool, address, &block));
    if (!berth_block_is_bare(block)) {
        berth_users users = berth_blocks_users(block);
        BERTH_EACH_USER(id, &users) {
            if (pool->streams[id]->may_vanish && !manager->captures.defers_frees) {
                BERTH_TRY(berth_order_fence(pool->streams[id]));
            }
        }
    }
    return BERTH_OK;
}

berth_status berth_manager_free_unchecked(berth_manager *manager, uint64_t address)
{
    bool waits = berth_captured_must_defer(manager, address);
    BERTH_TRY(waits ? BERTH_OK : fence_vanishing_streams(manager, address));
    return waits || berth_captured_must_defer(manager, address)
               ? berth_captured_defer(manager, address)
               : berth_manager_free_now(manager, address);
}

berth_status berth_manager_free_now(berth_manager *manager, uint64_t address)
{
    berth_pool *pool = &manager->pool;
    berth_span *block = NULL;
    BERTH_TRY(berth_blocks_find(pool, address, &block));
    BERTH_TRY(berth_blocks_prepare_free(pool, block));
    if (berth_learner_is_recording(&manager->learner)) {
        berth_learner_note(
            &manager->learner,
            (berth_note){.kind = BERTH_NOTE_FREE,
                         .address = address,
                         .was_shared = !berth_block_is_bare(block) && block->users != NULL});
    }
    if (berth_block_mark(block).owner == BERTH_OWNER_GRAPH) {
        berth_estates_note_free(manager, address, block->bytes);
    }
    berth_dormitory *dormitory = berth_sleep_dormitory(manager, berth_block_tag(block));
    if (dormitory != NULL && dormitory->latest == address) {
        dormitory->latest = 0;
    }
    berth_tags_count_free(manager, block);
    berth_events_send_block(manager, BERTH_EVENT_FREE, block, berth_span_stream(pool, block), 0);
    berth_blocks_free(pool, block);
    return BERTH_OK;
}

bool berth_manager_frees_at_once(const berth_manager *manager, const berth_span *block)
{
    bool may_wait = berth_manager_has(manager, BERTH_MANAGER_CHECK_GUARDS) ||
                    berth_captured_must_defer(manager, block->address) ||
                    manager->host_waits_made_up < manager->host_waits_failed;
    berth_users users = berth_blocks_users(block);
    BERTH_EACH_USER(id, &users) {
        may_wait |= manager->pool.streams[id]->may_vanish;
    }
    return !may_wait;
}

static berth_status freed_already(uint64_t address)
{
    return BERTH_FAIL(BERTH_ERR_ADDRESS,
                      "%p is not live: its block was freed already, and a capture keeps the memory",
                      berth_pointer(address));
}

berth_status berth_manager_note_use(berth_manager *manager, uint64_t address, berth_stream *stream)
{
    berth_span *block = NULL;
    /* A stream that is being destroyed may still run a task that frees. Its last fence covers it.
     */
    if (stream == NULL || stream->pool != &manager->pool || stream->phase != BERTH_STREAM_CLOSING) {
        BERTH_TRY(berth_manager_resolve(manager, &stream));
    }
    if ((block = berth_paging_find(manager, address)) != NULL) {
        berth_paging_note_use(manager, block, stream);
        return BERTH_OK;
    }
    BERTH_TRY(berth_captured_note_use(manager, address, stream));
    berth_cut *cut = berth_captured_find(manager, address);
    if (cut != NULL) {
        cut->is_noted |= stream->id != 0 && stream->id != cut->kind.stream;
        return BERTH_OK;
    }
    if (berth_registered_describe(manager, address, NULL)) {
        return BERTH_OK;
    }
    BERTH_TRY(berth_blocks_find(&manager->pool, address, &block));
    if (berth_block_mark(block).owner == BERTH_OWNER_CAPTURE) {
        return freed_already(address);
    }
    BERTH_TRY(berth_blocks_add_user(&manager->pool, block, stream));
    if (stream->id != 0 && stream->id != berth_span_stream_id(block)) {
        berth_events_send_block(manager, BERTH_EVENT_USE, block, stream, 0);
    }
    return BERTH_OK;
}

static berth_status check_and_free(berth_manager *manager, uint64_t address)
{
    berth_span *block = NULL;
    BERTH_TRY(berth_blocks_find(&manager->pool, address, &block));
    berth_failure overrun;
    berth_failure_keep(&overrun, berth_guards_check(manager, block, false));
    if (overrun.status != BERTH_OK && overrun.status != BERTH_ERR_OVERRUN) {
        return overrun.status;
    }
    BERTH_TRY(berth_manager_free_unchecked(manager, address));
    return overrun.status == BERTH_OK ? BERTH_OK : berth_failure_raise(&overrun);
}

berth_status berth_manager_free(berth_manager *manager, uint64_t address, berth_owner owner)
{
    berth_span *block = NULL;
    BERTH_TRY(berth_blocks_find(&manager->pool, address, &block));
    berth_owner found = berth_block_mark(block).owner;
    if (found == BERTH_OWNER_CAPTURE) {
        return freed_already(address);
    }
    if (found != owner && found != BERTH_OWNER_GRAPH) {
        static const char *const owners[] = {
            [BERTH_OWNER_ARENA] = "an arena's: berth_graph_memory_release()",
            [BERTH_OWNER_SCOPE] = "a scope's: berth_field_release()",
            [BERTH_OWNER_BUFFER] = "a buffer's: berth_buffer_drop()",
        };
        return BERTH_FAIL(BERTH_ERR_ADDRESS, "%p is %s gives it up", berth_pointer(address),
                          owners[found]);
    }
    return berth_manager_has(manager, BERTH_MANAGER_CHECK_GUARDS)
               ? check_and_free(manager, address)
               : berth_manager_free_unchecked(manager, address);
}

static berth_status free_any(berth_manager *manager, uint64_t address, berth_stream *stream)
{
    bool was_asleep = false;
    BERTH_TRY(berth_sleep_free(manager, address, BERTH_OWNER_CALLER, &was_asleep));
    if (was_asleep) {
        return BERTH_OK;
    }
    BERTH_TRY(stream != NULL ? berth_manager_note_use(manager, address, stream) : BERTH_OK);
    if (manager->paging.pager != NULL && berth_pager_covers(manager->paging.pager, address)) {
        return berth_paging_free(manager, address);
    }
    if (berth_registered_describe(manager, address, NULL)) {
        berth_registered_free(manager, address);
        return BERTH_OK;
    }
    if (berth_captured_find(manager, address) != NULL) {
        return berth_captured_free(manager, address);
    }
    return berth_manager_free(manager, address, BERTH_OWNER_CALLER);
}

static BERTH_NOINLINE berth_status free_slowly(berth_manager *manager, void *address,
                                               berth_stream *stream)
{
    if (address == NULL) {
        return BERTH_OK;
    }
    BERTH_TRY(berth_manager_enter(manager));
    return berth_manager_leave(manager, free_any(manager, berth_address(address), stream));
}

BERTH_INLINE void free_bare(berth_pool *pool, berth_span **link)
{
    if (berth_span_is(*link) == BERTH_SPAN_PLAIN) {
        berth_fast_free(pool, link);
    } else {
        berth_loan_fast_free(pool, link);
    }
    berth_lock_give(&pool->lock);
}

static BERTH_NOINLINE berth_status free_and_record(berth_manager *manager, berth_span **link)
{
    berth_learner_note_quickly(&manager->learner,
                               (berth_note){.kind = BERTH_NOTE_FREE, .address = (*link)->address});
    free_bare(&manager->pool, link);
    return BERTH_OK;
}

/* A NULL `stream` adds nothing to the block's own. */
BERTH_INLINE berth_status free_on(berth_manager *manager, void *address, berth_stream *stream)
{
    if (BERTH_UNLIKELY(manager == NULL || !berth_lock_try(&manager->pool.lock))) {
        return free_slowly(manager, address, stream);
    }
    berth_pool *pool = &manager->pool;
    berth_span **link = berth_block_link(pool, berth_address(address));
    const berth_span *block = *link;
    if (BERTH_LIKELY(block != NULL && berth_block_is_bare(block) &&
                     (stream == NULL ||
                      (stream == berth_span_stream(pool, block) && stream->fast_pool == pool)))) {
        if (BERTH_LIKELY(manager->fast_until != 0)) {
            free_bare(pool, link);
            return BERTH_OK;
        }
        if (manager->recorded_until != 0 && berth_learner_can_note_quickly(&manager->learner)) {
            return free_and_record(manager, link);
        }
    }
    berth_lock_give(&pool->lock);
    return free_slowly(manager, address, stream);
}

berth_status berth_free(berth_manager *manager, void *address)
{
    return free_on(manager, address, NULL);
}

berth_status berth_free_on(berth_manager *manager, void *address, berth_stream *stream)
{
    return free_on(manager, address, stream);
}

berth_status berth_note_use(berth_manager *manager, void *address, berth_stream *stream)
{
    BERTH_TRY(berth_manager_enter(manager));
    return berth_manager_leave(manager,
                               berth_manager_note_use(manager, berth_address(address), stream));
}
