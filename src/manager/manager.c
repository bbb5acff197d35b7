/* The manager's start and end, and its locks. */
#include "manager/manager.h"

#define DEFAULT_CHECKED_TAIL_BYTES 32
#define MOST_PADDING_BYTES BERTH_GIB
#define MOST_PAGE_BYTES (64 * BERTH_GIB)

berth_status berth_manager_enter(berth_manager *manager)
{
    if (manager == NULL) {
        return BERTH_FAIL(BERTH_ERR_ARGUMENT, "the manager is NULL");
    }
    if (BERTH_LIKELY(berth_lock_try(&manager->pool.lock))) {
        return BERTH_OK;
    }
    if (atomic_load_explicit(&manager->listening_thread, memory_order_relaxed) ==
        berth_thread_id()) {
        return BERTH_FAIL(BERTH_ERR_ARGUMENT, "an event listener may not call its manager");
    }
    berth_lock_contend(&manager->pool.lock);
    return BERTH_OK;
}

berth_status berth_manager_leave(berth_manager *manager, berth_status status)
{
    if (BERTH_UNLIKELY(manager->paging.pager != NULL) && status == BERTH_OK) {
        berth_paging_follow_pool(manager);
    }
    berth_lock_give(&manager->pool.lock);
    return status;
}

void berth_manager_begin_slow(berth_manager *manager)
{
    if (pthread_mutex_trylock(&manager->pool.slow_lock) != 0) {
        berth_lock_give(&manager->pool.lock);
        pthread_mutex_lock(&manager->pool.slow_lock);
        berth_lock_take(&manager->pool.lock);
    }
}

berth_status berth_manager_end_slow(berth_manager *manager, berth_status status)
{
    pthread_mutex_unlock(&manager->pool.slow_lock);
    return status;
}

berth_status berth_manager_enter_frozen(berth_manager *manager)
{
    BERTH_TRY(berth_manager_enter(manager));
    berth_captures_finish(manager); /* if that fails, the call finds the capture still open */
    berth_manager_begin_slow(manager);
    berth_manager_freeze(manager);
    return BERTH_OK;
}

berth_status berth_manager_enter_settled(berth_manager *manager)
{
    BERTH_TRY(berth_manager_enter(manager));
    berth_status status = berth_captures_finish(manager);
    return status == BERTH_OK ? BERTH_OK : berth_manager_leave(manager, status);
}

berth_status berth_manager_enter_to_move(berth_manager *manager, const char *what)
{
    BERTH_TRY(berth_manager_enter_settled(manager));
    berth_manager_begin_slow(manager);
    berth_manager_freeze(manager);
    berth_status status = berth_captures_refuse(manager, what);
    return status == BERTH_OK ? BERTH_OK : berth_manager_leave_frozen(manager, status);
}

berth_status berth_manager_leave_frozen(berth_manager *manager, berth_status status)
{
    return berth_manager_leave(
        manager, berth_manager_end_slow(manager, berth_manager_thaw(manager, status)));
}

void berth_manager_nap(berth_manager *manager)
{
    berth_lock_give(&manager->pool.lock);
    berth_thread_nap();
    berth_lock_take(&manager->pool.lock);
}

void berth_manager_gate(berth_manager *manager)
{
    const berth_learner *learner = &manager->learner;
    bool watched = manager->listener_count != 0 || manager->captures.defers_frees ||
                   berth_manager_has(manager, BERTH_MANAGER_CHECK_GUARDS) ||
                   manager->host_waits_made_up < manager->host_waits_failed;
    bool recording = berth_learner_is_recording(learner);
    uint64_t tick = watched ? 0 : manager->history.next_tick;
    uint64_t from_bins = manager->careful || manager->buffers.frozen != 0 ||
                                 manager->swapping.is_following ||
                                 berth_learner_is_following(learner)
                             ? berth_min(tick, 1)
                             : tick;
    manager->fast_until = recording ? 0 : from_bins;
    manager->recorded_until = recording ? from_bins : 0;
    manager->planned_until = recording || berth_learner_borrower(learner) == NULL ? 0 : tick;
}

static void on_fork(void *owner, berth_fork_phase phase)
{
    berth_manager *manager = owner;
    berth_pool *pool = &manager->pool;
    if (phase == BERTH_FORK_SETTLE) {
        /* Queued work does not run in the child, and a buffer must not lose its bytes by that. */
        pthread_mutex_lock(&pool->slow_lock);
        berth_lock_take(&pool->lock);
        berth_manager_freeze(manager);
        berth_manager_thaw(manager, berth_buffers_finish_moves(&manager->buffers));
        berth_lock_give(&pool->lock);
        return;
    }
    if (phase == BERTH_FORK_BEFORE) {
        berth_lock_take(&pool->lock);
        berth_pool_withhold_idle(pool);
        return;
    }
    if (phase == BERTH_FORK_LAST) {
        return;
    }
    berth_pool_end_withholding(pool);
    if (phase == BERTH_FORK_CHILD) {
        /* The threads that were inside a call are not in the child. */
        for (uint32_t id = 0; id < pool->stream_count; id++) {
            pool->streams[id]->recording = 0;
        }
        berth_scopes_unbusy(&manager->scopes);
        berth_estates_unbusy(manager);
        berth_disk_disown(&manager->tiers);
    }
    berth_lock_give(&pool->lock);
    pthread_mutex_unlock(&pool->slow_lock);
}

static berth_status read_options(berth_manager_options *own, const berth_manager_options *options)
{
    BERTH_TRY(berth_struct_read(own, sizeof(*own), options, "berth_manager_options"));
    BERTH_TRY(berth_flags_check(own->flags,
                                BERTH_MANAGER_NO_VIRTUAL_MEMORY | BERTH_MANAGER_KEEP_MEMORY |
                                    BERTH_MANAGER_GROW_BEFORE_WAITING | BERTH_MANAGER_CHECK_GUARDS |
                                    BERTH_MANAGER_NO_LEARNING | BERTH_MANAGER_WAIT_FOR_PLANS |
                                    BERTH_MANAGER_SWAP | BERTH_MANAGER_NO_DISK |
                                    BERTH_MANAGER_NO_IO_URING,
                                "berth_manager_options"));
    if (own->device != NULL && own->device_name != NULL) {
        return BERTH_FAIL(BERTH_ERR_ARGUMENT, "give either `device` or `device_name`, not both");
    }
    const berth_host_allocator *source = own->host_allocator;
    if (source != NULL && (source->alloc == NULL || source->free == NULL)) {
        return BERTH_FAIL(BERTH_ERR_ARGUMENT, "`host_allocator` needs both of its functions");
    }
    if (own->tail_bytes > MOST_PADDING_BYTES || own->guard_bytes > MOST_PADDING_BYTES) {
        return BERTH_FAIL(BERTH_ERR_ARGUMENT, "`tail_bytes` and `guard_bytes` may be up to %s",
                          BERTH_SIZE(MOST_PADDING_BYTES));
    }
    return BERTH_OK;
}

static berth_status fit_options_to_device(berth_manager_options *own)
{
    const berth_device_table *table = &own->device->table;
    if (own->page_bytes == 0) {
        own->page_bytes = table->granularity;
    }
    if (!berth_is_power_of_two(own->page_bytes) || own->page_bytes < table->granularity ||
        own->page_bytes > MOST_PAGE_BYTES) {
        return BERTH_FAIL(BERTH_ERR_ARGUMENT,
                          "`page_bytes` is %" PRIu64 ": it must be a power of two from %s to %s",
                          own->page_bytes, BERTH_SIZE(table->granularity),
                          BERTH_SIZE(MOST_PAGE_BYTES));
    }
    if ((own->flags & BERTH_MANAGER_NO_VIRTUAL_MEMORY) != 0 && table->segment_alloc == NULL) {
        return BERTH_FAIL(BERTH_ERR_UNSUPPORTED, "the device %s has no segments", table->name);
    }
    if ((own->flags & BERTH_MANAGER_CHECK_GUARDS) != 0) {
        if (table->copy == NULL || table->fill == NULL ||
            berth_device_can(own->device, BERTH_DEVICE_NO_DATA)) {
            return BERTH_FAIL(BERTH_ERR_UNSUPPORTED,
                              "checking guards needs a device with `copy`, `fill` and real bytes, "
                              "which sim has with BERTH_SIM_REAL_BYTES");
        }
        own->tail_bytes = own->tail_bytes != 0 ? own->tail_bytes : DEFAULT_CHECKED_TAIL_BYTES;
    }
    own->guard_bytes = berth_round_up(berth_max(own->guard_bytes, 1), table->alignment);
    own->segment_bytes = berth_min(
        own->segment_bytes != 0 ? own->segment_bytes : own->capacity_bytes, BERTH_MAX_BYTES);
    return BERTH_OK;
}

static berth_status start(berth_manager *manager)
{
    const berth_manager_options *options = &manager->options;
    berth_pool *pool = &manager->pool;
    pool->device = options->device;
    pool->heap = &manager->heap;
    pool->grain = options->device->table.alignment;
    pool->page_bytes = options->page_bytes;
    pool->capacity_bytes = options->capacity_bytes != 0 ? options->capacity_bytes : UINT64_MAX;
    pool->has_pages = berth_device_can(options->device, BERTH_DEVICE_VIRTUAL_MEMORY) &&
                      !berth_manager_has(manager, BERTH_MANAGER_NO_VIRTUAL_MEMORY);
    manager->round_up_bytes = options->tail_bytes + pool->grain - 1;
    manager->most_fast_bytes = BERTH_MAX_BYTES;
    manager->grain_mask = ~(pool->grain - 1);
    manager->history.rounds_per_slot = 1;
    manager->fork_hook = (berth_fork_hook){.run = on_fork, .owner = manager};
    manager->buffers.pool = pool;
    manager->scopes.heap = &manager->heap;
    manager->captures.graphs.heap = &manager->heap;
    berth_learner_open(&manager->learner, pool);
    BERTH_TRY(berth_pool_open(pool));
    BERTH_TRY(berth_manager_open_buffers(manager));
    /* A child can go on using memory only where it gets a copy of it. */
    return berth_device_can(options->device, BERTH_DEVICE_HOST_ACCESS)
               ? berth_fork_hook_add(&manager->fork_hook)
               : BERTH_OK;
}

static berth_status create_on_device(berth_manager_options *own, berth_manager **out)
{
    BERTH_TRY(fit_options_to_device(own));
    berth_heap heap = {0};
    if (own->host_allocator != NULL) {
        heap.source = *own->host_allocator;
    }
    berth_manager *manager = berth_heap_alloc(&heap, sizeof(*manager));
    if (manager == NULL) {
        return BERTH_OUT_OF_HOST_MEMORY();
    }
    manager->heap = heap;
    manager->options = *own;
    berth_status status = start(manager);
    if (status != BERTH_OK) {
        berth_manager_destroy(manager);
        return status;
    }
    *out = manager;
    return BERTH_OK;
}

berth_status berth_manager_create(const berth_manager_options *options, berth_manager **out)
{
    BERTH_REQUIRE(out);
    berth_manager_options own;
    BERTH_TRY(read_options(&own, options));
    if (own.device != NULL) {
        return create_on_device(&own, out);
    }
    BERTH_TRY(berth_device_open(own.device_name != NULL ? own.device_name : "host", &own.device));
    berth_status status = create_on_device(&own, out);
    if (status == BERTH_OK) {
        (*out)->owns_device = true;
    } else {
        berth_device_destroy(own.device);
    }
    return status;
}

void berth_manager_destroy(berth_manager *manager)
{
    if (manager == NULL) {
        return;
    }
    berth_fork_hook_remove(&manager->fork_hook);
    berth_captures_close(manager);
    berth_learner_close(&manager->learner);
    berth_swapping_close(manager);
    berth_sleep_close(manager);
    berth_tiers_close(&manager->tiers); /* before any memory that its transfers may touch */
    berth_registered_close(manager);
    berth_buffers_close(&manager->buffers);
    berth_pool_close(&manager->pool);
    berth_paging_close(manager);
    berth_scopes_close(&manager->scopes);
    berth_estates_close(manager);
    berth_names_free(&manager->tag_names, &manager->heap);
    BERTH_ARRAY_FREE(&manager->heap, &manager->tags);
    if (manager->owns_device) {
        berth_device_destroy(manager->options.device);
    }
    berth_heap heap = manager->heap;
    berth_heap_free(&heap, manager, sizeof(*manager));
}

berth_device *berth_manager_get_device(const berth_manager *manager)
{
    return manager != NULL ? manager->options.device : NULL;
}
