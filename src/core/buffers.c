/* Making buffers, and giving them up. */
#include "core/core.h"

static void take_block(berth_manager *manager, berth_storage *storage, uint64_t address,
                       uint64_t alignment)
{
    berth_pool *pool = &manager->pool;
    berth_span *block = NULL;
    berth_blocks_find(pool, address, &block);
    storage->bytes = block->bytes;
    manager->buffers.idle_bytes[BERTH_IDLE_UNMOVABLE] += block->bytes;
    storage->requested = block->requested;
    storage->alignment = alignment;
    storage->mark = block->mark;
    storage->last_use = manager->buffers.clock;
    berth_storage_attach(&manager->buffers, storage, block, pool->epoch);
    /* Its guards are bytes to keep. */
    storage->has_guards = berth_manager_has(manager, BERTH_MANAGER_CHECK_GUARDS);
    berth_storage_become(&manager->buffers, storage,
                         storage->has_guards ? BERTH_DIRTY : BERTH_CLEAN);
    berth_storage_admit(storage, berth_span_stream(pool, block)); /* its own, so with no wait */
    berth_buffers_announce(&manager->buffers, BERTH_EVENT_ALLOC, storage);
}

static berth_status add_group(berth_manager *manager, const berth_block_order *members,
                              berth_part *parts, berth_buffer *out)
{
    berth_buffers *buffers = &manager->buffers;
    berth_request request = {0};
    berth_manager_lay_out(manager, members, parts, &request);
    /* One block holds them all, with their guards. */
    berth_alloc_options options = *members->options;
    const berth_part *last = &parts[members->count - 1];
    bool is_guarded = (options.flags & BERTH_ALLOC_COMMUNICATION) != 0;
    uint64_t bytes = is_guarded || request.bytes > BERTH_MAX_BYTES
                         ? request.bytes
                         : request.bytes - last->bytes + last->requested;
    options.flags &= ~(uint32_t)BERTH_ALLOC_COMMUNICATION;
    berth_block_order whole = {&bytes, 1, &options, BERTH_OWNER_BUFFER};
    berth_part part = {0};
    berth_manager_lay_out(manager, &whole, &part, &request);
    request.stream = options.stream;
    BERTH_TRY(berth_pool_resolve(&manager->pool, &request.stream));
    berth_steps_before_buffer_call(&manager->policy);
    berth_placement place = berth_actions_before_alloc(&manager->policy, &request, false);
    BERTH_TRY(berth_pool_refuse_in_capture(&manager->pool, "making a buffer"));
    whole.address = place.address;
    whole.neighbour = place.neighbour;

    berth_storage *storage = NULL;
    void *address = NULL;
    BERTH_TRY(berth_buffers_add_storage(buffers, &storage));
    berth_status status = berth_manager_alloc(manager, &whole, &address);
    if (status != BERTH_OK) {
        berth_buffers_remove_storage(buffers, storage);
        return status;
    }
    take_block(manager, storage, berth_address(address), request.alignment);
    for (uint64_t i = 0, offset = 0; i < members->count; offset += parts[i++].bytes) {
        out[i] =
            berth_buffers_add_view(buffers, storage, offset + parts[i].front, parts[i].requested);
    }
    berth_swapping_note_creation(&manager->policy, storage, out[0], place.slot);
    return BERTH_OK;
}

static berth_status create(berth_manager *manager, const berth_block_order *members,
                           berth_buffer *out)
{
    berth_part one = {0};
    BERTH_ARRAY(berth_part) many = {0};
    BERTH_TRY(berth_buffers_promise_views(&manager->buffers, members->count));
    berth_status status =
        members->count > 1 ? BERTH_ARRAY_RESERVE(&manager->heap, &many, members->count) : BERTH_OK;
    if (status == BERTH_OK) {
        status = add_group(manager, members, members->count > 1 ? many.items : &one, out);
    }
    manager->buffers.promised_views -= status == BERTH_OK ? 0 : members->count;
    BERTH_ARRAY_FREE(&manager->heap, &many);
    return status;
}

berth_status berth_buffer_create_group(berth_manager *manager, const uint64_t *sizes, size_t count,
                                       const berth_alloc_options *options, berth_buffer *out)
{
    berth_alloc_options own;
    BERTH_TRY(berth_alloc_options_read(&own, options));
    if (count == 0) {
        return BERTH_OK;
    }
    BERTH_REQUIRE(sizes);
    BERTH_REQUIRE(out);
    BERTH_TRY(berth_manager_enter_current(manager));
    return berth_manager_leave(manager,
                               create(manager, &(berth_block_order){sizes, count, &own}, out));
}

berth_status berth_buffer_create(berth_manager *manager, uint64_t bytes,
                                 const berth_alloc_options *options, berth_buffer *out)
{
    return berth_buffer_create_group(manager, &bytes, 1, options, out);
}

berth_status berth_manager_add_absent_buffer(berth_manager *manager, uint64_t bytes,
                                             const berth_alloc_options *options,
                                             berth_backing *copy, berth_buffer *out)
{
    berth_buffers *buffers = &manager->buffers;
    berth_request request = {0};
    berth_storage *storage = NULL;
    berth_manager_lay_out(manager, &(berth_block_order){&bytes, 1, options}, &(berth_part){0},
                          &request);
    if (request.bytes > BERTH_MAX_BYTES) {
        return BERTH_FAIL(BERTH_ERR_ARGUMENT, "no buffer can have %" PRIu64 " bytes", bytes);
    }
    BERTH_TRY(berth_tags_check(&manager->pool, options->tag));
    if (berth_tags_sleeper(&manager->pool, options->tag) != NULL) {
        return BERTH_FAIL(BERTH_ERR_UNSUPPORTED,
                          "a buffer cannot have the tag '%.60s', which may sleep",
                          berth_tags_name(&manager->pool, options->tag));
    }
    BERTH_TRY(berth_buffers_promise_views(buffers, 1));
    berth_status status = berth_buffers_add_storage(buffers, &storage);
    if (status != BERTH_OK) {
        buffers->promised_views--;
        return status;
    }
    storage->bytes = request.bytes;
    storage->requested = bytes;
    storage->alignment = request.alignment;
    storage->mark = (berth_mark){(uint16_t)options->tag, BERTH_OWNER_BUFFER};
    storage->last_use = buffers->clock;
    storage->copy = copy;
    buffers->idle_bytes[BERTH_IDLE_UNMOVABLE] += storage->bytes;
    buffers->away_bytes += storage->bytes;
    berth_blocks_note_absent_made(&manager->pool);
    berth_storage_become(buffers, storage, copy != NULL ? BERTH_AWAY : BERTH_EMPTY);
    *out = berth_buffers_add_view(buffers, storage, 0, bytes);
    berth_buffers_announce(buffers, BERTH_EVENT_ALLOC, storage);
    berth_swapping_note_creation(&manager->policy, storage, *out, BERTH_NO_SLOT);
    return BERTH_OK;
}

static berth_status add_view(berth_buffers *buffers, berth_buffer buffer, uint64_t offset,
                             uint64_t bytes, berth_buffer *out)
{
    berth_view *found = NULL;
    BERTH_TRY(berth_buffers_find(buffers, buffer, &found));
    berth_view base = *found;
    if (offset > base.bytes || bytes > base.bytes - offset) {
        return BERTH_FAIL(BERTH_ERR_ARGUMENT,
                          "a view of %" PRIu64 " bytes at offset %" PRIu64
                          " ends beyond buffer %#" PRIx64 ", which has %" PRIu64,
                          bytes, offset, buffer, base.bytes);
    }
    BERTH_TRY(berth_buffers_promise_views(buffers, 1));
    *out = berth_buffers_add_view(buffers, base.storage, base.offset + offset, bytes);
    return BERTH_OK;
}

berth_status berth_buffer_view(berth_manager *manager, berth_buffer buffer, uint64_t offset,
                               uint64_t bytes, berth_buffer *out)
{
    BERTH_REQUIRE(out);
    BERTH_TRY(berth_manager_enter(manager));
    return berth_manager_leave(manager, add_view(&manager->buffers, buffer, offset, bytes, out));
}

berth_status berth_buffer_retain(berth_manager *manager, berth_buffer buffer)
{
    BERTH_TRY(berth_manager_enter(manager));
    berth_view *view = NULL;
    berth_status status = berth_buffers_find(&manager->buffers, buffer, &view);
    if (status == BERTH_OK) {
        view->references++;
    }
    return berth_manager_leave(manager, status);
}

/* Whether freeing it waits for nothing, and so never unlocks. */
static bool goes_at_once(const berth_manager *manager, const berth_storage *storage)
{
    return storage->copy == NULL && storage->saved_epoch == 0 && storage->block != NULL &&
           !storage->is_locked && berth_manager_frees_at_once(manager, storage->block);
}

/* After a failure the buffer stays, and may move, so a read that is still queued counts as a use.
 */
static berth_status check_guards(berth_manager *manager, berth_storage *storage)
{
    berth_pool *pool = &manager->pool;
    berth_span *records = NULL;
    BERTH_TRY(berth_blocks_prepare(pool, 1, &records));
    berth_status status = berth_guards_check(manager, storage->block);
    berth_blocks_unprepare(pool, records);
    if (berth_gate_has(&manager->pool, BERTH_GATE_HOST_WORK)) {
        berth_blocks_add_user(pool, storage->block, manager->pool.host_work);
        storage->use_epoch = pool->epoch;
    }
    return status;
}

static berth_status free_room(berth_manager *manager, berth_storage *storage,
                              berth_failure *overrun)
{
    berth_buffers *buffers = &manager->buffers;
    if (storage->block != NULL && storage->has_guards && storage->state != BERTH_MOVING) {
        berth_failure_keep(overrun, check_guards(manager, storage));
        BERTH_TRY(overrun->status != BERTH_ERR_OVERRUN ? overrun->status : BERTH_OK);
    }
    /* A capture begins after every save has ended, and has to see the free. */
    if (storage->block != NULL && storage->saved_epoch != 0 && !manager->pool.is_quiet) {
        BERTH_TRY(berth_storage_give_up_room(buffers, storage, NULL));
    }
    if (storage->block == NULL) {
        buffers->away_bytes -= storage->bytes;
        berth_blocks_note_absent_freed(&manager->pool);
        return BERTH_OK;
    }
    /* The pool stays locked from the free on, so nothing else is at this address yet. */
    BERTH_TRY(berth_manager_free_unchecked(manager, storage->address));
    berth_storage_detach(buffers, storage);
    return BERTH_OK;
}

/* The outcome of the transfer no longer matters, unless its memory may still be touched. */
static berth_status end_transfer(berth_buffers *buffers, berth_storage *storage)
{
    berth_status status = berth_storage_finish_transfer(buffers, storage, true);
    return berth_residency_is_in_transfer(storage->state) ? status : BERTH_OK;
}

/* Ends whatever other threads are doing with the storage, and then frees its room. Slow. */
static berth_status free_room_slowly(berth_manager *manager, berth_storage *storage,
                                     berth_failure *overrun)
{
    berth_buffers *buffers = &manager->buffers;
    while (storage->is_locked || berth_residency_is_in_transfer(storage->state)) {
        if (storage->is_locked) {
            berth_pool_await_change(&manager->pool);
        }
        BERTH_TRY(end_transfer(buffers, storage));
    }
    berth_storage_lock(buffers, storage);
    return berth_storage_unlock(buffers, storage, free_room(manager, storage, overrun));
}

static berth_status drop_last(berth_manager *manager, berth_buffer buffer, berth_storage *storage)
{
    berth_buffers *buffers = &manager->buffers;
    berth_failure overrun;
    overrun.status = BERTH_OK;
    /* No other thread can retain it, or make a view of it, while the pool is unlocked. */
    berth_view *view = berth_buffers_view(buffers, buffer);
    size_t index = (size_t)(view - buffers->views.items);
    view->handle = berth_round_down(buffer, BERTH_GENERATION);
    berth_status status = BERTH_OK;
    if (goes_at_once(manager, storage)) {
        status = free_room(manager, storage, &overrun);
    } else if ((status = end_transfer(buffers, storage)) == BERTH_OK) {
        berth_pool_begin_slow(&manager->pool);
        status = berth_pool_end_slow(&manager->pool, free_room_slowly(manager, storage, &overrun));
    }
    buffers->views.items[index].handle = buffer;
    BERTH_TRY(status);
    berth_backing_delete(&manager->tiers, storage->copy);
    storage->copy = NULL;
    storage->shift = storage->admitted = 0;
    berth_storage_become(buffers, storage, BERTH_EMPTY);
    berth_buffers_announce(buffers, BERTH_EVENT_FREE, storage);
    berth_swapping_note_drop(&manager->policy, storage);
    berth_buffers_remove_view(buffers, &buffers->views.items[index]);
    berth_buffers_remove_storage(buffers, storage);
    berth_reuse_record_events(&manager->pool);
    return overrun.status == BERTH_OK ? BERTH_OK : berth_failure_raise(&overrun);
}

static berth_status drop(berth_manager *manager, berth_buffer buffer)
{
    berth_view *view = NULL;

    BERTH_TRY(berth_buffers_find(&manager->buffers, buffer, &view));
    if (view->references > 1) {
        view->references--;
        return BERTH_OK;
    }
    if (view->pins != 0 || view->wanted != 0) {
        return BERTH_FAIL(BERTH_ERR_ARGUMENT,
                          "buffer %#" PRIx64 " is acquired: release it before its last drop",
                          buffer);
    }
    if (view->storage->handles > 1) {
        berth_buffers_remove_view(&manager->buffers, view);
        return BERTH_OK;
    }
    return drop_last(manager, buffer, view->storage);
}

berth_status berth_buffer_drop(berth_manager *manager, berth_buffer buffer)
{
    if (buffer == 0) {
        return BERTH_OK;
    }
    BERTH_TRY(berth_manager_enter(manager));
    return berth_manager_leave(manager, drop(manager, buffer));
}

berth_status berth_buffer_get_info(berth_manager *manager, berth_buffer buffer,
                                   berth_buffer_info *info)
{
    BERTH_REQUIRE(info);
    BERTH_TRY(berth_manager_enter(manager));
    berth_view *view = NULL;
    berth_status status = berth_buffers_find(&manager->buffers, buffer, &view);
    if (status == BERTH_OK) {
        const berth_storage *storage = view->storage;
        berth_buffer_info found = {
            .bytes = view->bytes,
            .offset = view->offset,
            .storage = storage->serial,
            .references = view->references,
            .acquires = view->pins,
            .tier = storage->block != NULL ? BERTH_TIER_DEVICE : berth_backing_tier(storage->copy),
            .copy = storage->block != NULL ? berth_backing_tier(storage->copy) : BERTH_TIER_NONE,
            .advice = storage->advice,
        };
        status = berth_struct_write(info, &found, sizeof(found), "berth_buffer_info");
    }
    return berth_manager_leave(manager, status);
}

const berth_feature berth_buffer_feature = {.freed_by = "a buffer's: berth_buffer_drop()"};
