/* Freeing blocks, and noting the streams that use them. */
#include "core/core.h"
#include "pool/reservation.h"

/* A block that sleeps can be freed too. */
static berth_status find_freeable(const berth_pool *pool, uint64_t address, berth_span **block)
{
    *block = berth_blocks_look_up(pool, address);
    return *block != NULL ? BERTH_OK : berth_blocks_find(pool, address, block);
}

/* The feature that needs the block after its free, or NULL. */
static const berth_feature *keeper_of(const berth_manager *manager, const berth_span *block)
{
    BERTH_EACH_FEATURE(feature, manager, needs) {
        if ((*feature)->needs(manager, block)) {
            return *feature;
        }
    }
    return NULL;
}

static berth_status fence_vanishing_streams(berth_manager *manager, uint64_t address)
{
    berth_pool *pool = &manager->pool;
    berth_span *block = NULL;
    BERTH_TRY(berth_work_await_host(pool));
    BERTH_TRY(find_freeable(pool, address, &block));
    if (!berth_block_is_bare(block)) {
        berth_users users = berth_blocks_users(block);
        BERTH_EACH_USER(id, &users) {
            if (pool->streams[id]->may_vanish &&
                !berth_gate_has(&manager->pool, BERTH_GATE_CAPTURE)) {
                BERTH_TRY(berth_order_fence(pool->streams[id]));
            }
        }
    }
    return BERTH_OK;
}

/* Only the calls that free these blocks record events before they return. Later, a stream may be
 * gone. */
static bool records_events(const berth_span *block)
{
    return !berth_block_is_foreign(block) && !berth_block_is_bare(block) && block->users != NULL &&
           (block->mark.owner == BERTH_OWNER_CALLER || block->mark.owner == BERTH_OWNER_BUFFER);
}

berth_status berth_manager_free_unchecked(berth_manager *manager, uint64_t address)
{
    BERTH_ASSERT_LOCKED(&manager->pool);
    berth_span *block = NULL;
    BERTH_TRY(find_freeable(&manager->pool, address, &block));
    const berth_feature *keeper = keeper_of(manager, block);
    bool has_streams =
        !berth_block_is_foreign(block) || berth_span_is(block) == BERTH_SPAN_SLEEPING_PIECE;
    if (keeper == NULL && has_streams) {
        BERTH_TRY(fence_vanishing_streams(manager, address));
        BERTH_TRY(find_freeable(&manager->pool, address, &block));
        keeper = keeper_of(manager, block);
    }
    if (keeper != NULL) {
        return keeper->keep(manager, address);
    }
    if (manager->pool.separates_streams && records_events(block)) {
        berth_reuse_note_free(&manager->pool, berth_span_stream_id(block), block->users);
    }
    return berth_manager_free_now(manager, address);
}

berth_status berth_manager_free_now(berth_manager *manager, uint64_t address)
{
    BERTH_ASSERT_LOCKED(&manager->pool);
    berth_pool *pool = &manager->pool;
    berth_span *block = NULL;
    BERTH_TRY(find_freeable(pool, address, &block));
    const berth_feature *owner = berth_owner_of(manager, block);
    if (berth_block_is_foreign(block)) {
        return owner->free(manager, block);
    }
    BERTH_TRY(berth_blocks_prepare_free(pool, block));
    bool is_swapped = manager->learner.swaps && berth_block_mark(block).owner == BERTH_OWNER_BUFFER;
    if (berth_learner_is_recording(&manager->learner) && !is_swapped) {
        berth_learner_note(
            &manager->learner,
            (berth_note){.kind = BERTH_NOTE_FREE,
                         .address = address,
                         .was_shared = !berth_block_is_bare(block) && block->users != NULL});
    }
    if (owner->forget != NULL) {
        owner->forget(manager, block);
    }
    berth_tags_count_free(&manager->pool, block);
    berth_events_send_block(&manager->pool, BERTH_EVENT_FREE, block, berth_span_stream(pool, block),
                            0);
    berth_blocks_free(pool, block);
    return BERTH_OK;
}

bool berth_manager_frees_at_once(const berth_manager *manager, const berth_span *block)
{
    BERTH_ASSERT_LOCKED(&manager->pool);
    bool may_wait = berth_manager_has(manager, BERTH_MANAGER_CHECK_GUARDS) ||
                    keeper_of(manager, block) != NULL ||
                    berth_gate_has(&manager->pool, BERTH_GATE_HOST_WORK);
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
    BERTH_ASSERT_LOCKED(&manager->pool);
    berth_span *block = NULL;
    /* A stream that is being destroyed may still run a task that frees. Its last fence covers it.
     */
    if (stream == NULL || stream->pool != &manager->pool || stream->phase != BERTH_STREAM_CLOSING) {
        BERTH_TRY(berth_pool_resolve(&manager->pool, &stream));
    }
    BERTH_EACH_FEATURE(feature, manager, observe_use) {
        BERTH_TRY((*feature)->observe_use(manager, address, stream));
    }
    BERTH_TRY(berth_blocks_find(&manager->pool, address, &block));
    if (berth_block_mark(block).is_kept) {
        return freed_already(address);
    }
    if (berth_block_is_foreign(block)) {
        if (berth_owner_of(manager, block)->note_use != NULL) {
            berth_owner_of(manager, block)->note_use(manager, block, stream);
        }
        return BERTH_OK;
    }
    BERTH_TRY(berth_blocks_add_user(&manager->pool, block, stream));
    if (stream->id != 0 && stream->id != berth_span_stream_id(block)) {
        berth_events_send_block(&manager->pool, BERTH_EVENT_USE, block, stream, 0);
    }
    return BERTH_OK;
}

static berth_status check_and_free(berth_manager *manager, uint64_t address)
{
    berth_span *block = NULL;
    BERTH_TRY(berth_blocks_find(&manager->pool, address, &block));
    berth_failure overrun;
    berth_failure_keep(&overrun, berth_guards_check(manager, block));
    if (overrun.status != BERTH_OK && overrun.status != BERTH_ERR_OVERRUN) {
        return overrun.status;
    }
    BERTH_TRY(berth_manager_free_unchecked(manager, address));
    return overrun.status == BERTH_OK ? BERTH_OK : berth_failure_raise(&overrun);
}

berth_status berth_manager_free(berth_manager *manager, uint64_t address, berth_owner owner)
{
    BERTH_ASSERT_LOCKED(&manager->pool);
    berth_span *block = NULL;
    if (manager->pager != NULL && berth_pager_covers(manager->pager, address) &&
        berth_blocks_look_up(&manager->pool, address) == NULL) {
        return BERTH_FAIL(BERTH_ERR_ADDRESS, "%p does not start a paged block that is live",
                          berth_pointer(address));
    }
    BERTH_TRY(find_freeable(&manager->pool, address, &block));
    const char *freed_by = berth_owner_of(manager, block)->freed_by;
    if (berth_block_mark(block).is_kept) {
        return freed_already(address);
    }
    if (berth_block_mark(block).owner != owner && freed_by != NULL) {
        return BERTH_FAIL(BERTH_ERR_ADDRESS, "%p is %s gives it up", berth_pointer(address),
                          freed_by);
    }
    return berth_manager_has(manager, BERTH_MANAGER_CHECK_GUARDS) && !berth_block_is_foreign(block)
               ? check_and_free(manager, address)
               : berth_manager_free_unchecked(manager, address);
}

static berth_status free_any(berth_manager *manager, uint64_t address, berth_stream *stream)
{
    const berth_span *block = stream != NULL ? berth_blocks_look_up(&manager->pool, address) : NULL;
    if (block != NULL && berth_span_is(block) != BERTH_SPAN_SLEEPING_PIECE) {
        BERTH_TRY(berth_manager_note_use(manager, address, stream));
    }
    return berth_manager_free(manager, address, BERTH_OWNER_CALLER);
}

berth_status berth_free_slowly(berth_manager *manager, void *address, berth_stream *stream)
{
    if (address == NULL) {
        return BERTH_OK;
    }
    BERTH_TRY(berth_manager_enter(manager));
    berth_status status = free_any(manager, berth_address(address), stream);
    berth_reuse_record_events(&manager->pool);
    if (status == BERTH_OK) {
        berth_manager_end_slow_call(manager, 0);
    }
    return berth_manager_leave(manager, status);
}

berth_status berth_note_use(berth_manager *manager, void *address, berth_stream *stream)
{
    BERTH_TRY(berth_manager_enter(manager));
    return berth_manager_leave(manager,
                               berth_manager_note_use(manager, berth_address(address), stream));
}
