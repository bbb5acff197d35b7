/* The start and end of captures.
 *
 * Any fence that the pool records unbidden might land in a capture, since a stream can join one at
 * any moment. So a capture starts with all work waited for, and no memory is freed until its end.
 * The pool is then *quiet*: all its free memory is ready for every stream. */
#include "manager/manager.h"

#include <berth/capture.h>

berth_status berth_captures_refuse(const berth_manager *manager, const char *what)
{
    return manager->pool.is_quiet
               ? BERTH_FAIL(BERTH_ERR_ARGUMENT, "%s is not possible while a capture is open", what)
               : BERTH_OK;
}

static berth_status is_capturing(berth_stream *stream, bool *is)
{
    *is = false;
    if (stream->id == 0 || stream->phase != BERTH_STREAM_OPEN) {
        return BERTH_OK;
    }
    stream->recording++;
    berth_status status = BERTH_POOL_CALL(stream->pool, stream_is_capturing, stream->native, is);
    stream->recording--;
    return status;
}

static berth_status is_any_capturing(berth_pool *pool, bool *is)
{
    *is = false;
    for (uint32_t id = 1; id < pool->stream_count && !*is; id++) {
        berth_stream *stream = pool->streams[id];
        BERTH_TRY(!stream->may_vanish || stream->blocks != 0 ? is_capturing(stream, is) : BERTH_OK);
    }
    return BERTH_OK;
}

berth_status berth_captures_route(berth_manager *manager, berth_stream *stream,
                                  berth_graph_pool **out)
{
    bool is = false;
    *out = NULL;
    BERTH_TRY(manager->pool.is_quiet ? is_capturing(stream, &is) : BERTH_OK);
    const berth_captures *captures = &manager->captures;
    bool is_one_graph = true;
    int best = -1;
    for (size_t i = 0; is && i < captures->open.count; i++) {
        const berth_open_capture *open = &captures->open.items[i];
        int match = 2 * (open->stream == stream) + (open->thread == berth_thread_id());
        is_one_graph &= open->graph == captures->open.items[0].graph;
        *out = match >= best ? open->graph : *out;
        best = match >= best ? match : best;
    }
    if (best == 0 && !is_one_graph) {
        return BERTH_FAIL(
            BERTH_ERR_ARGUMENT,
            "several captures are open, and neither this stream nor this thread began one");
    }
    return BERTH_OK;
}

static berth_status make_quiet(berth_manager *manager)
{
    berth_pool *pool = &manager->pool;
    bool is_late = false;
    BERTH_TRY(is_any_capturing(pool, &is_late));
    if (is_late) {
        return BERTH_FAIL(BERTH_ERR_ARGUMENT,
                          "a stream is capturing already: tell the manager before that begins");
    }
    BERTH_TRY(berth_manager_settle_host(manager));
    if (!berth_pool_drain(pool)) {
        return BERTH_FAIL(BERTH_ERR_DEVICE, "waiting for the streams: %s", berth_last_error());
    }
    /* Work on the memory of graphs may be on streams that were not waited for. */
    BERTH_TRY(manager->captures.graphs.chunk_bytes != 0 ? berth_pool_sync(pool) : BERTH_OK);
    /* Idle pages cannot move during the capture, so they go now, and come back where needed. */
    BERTH_TRY(pool->has_pages ? berth_history_release_idle(manager, 0) : BERTH_OK);
    pool->is_quiet = true;
    for (uint32_t id = 1; id < pool->stream_count; id++) {
        while (pool->streams[id]->recording != 0) {
            berth_manager_nap(manager);
        }
    }
    berth_graph_pools_note_idle(&manager->captures.graphs);
    return BERTH_OK;
}

static void forget_ended(berth_captures *captures)
{
    size_t kept = 0;
    for (size_t i = 0; i < captures->open.count; i++) {
        berth_open_capture open = captures->open.items[i];
        open.graph->users -= open.has_ended;
        captures->open.items[kept] = open;
        kept += !open.has_ended;
    }
    captures->open.count = kept;
}

static bool have_all_ended(const berth_captures *captures)
{
    bool have = true;
    for (size_t i = 0; i < captures->open.count; i++) {
        have &= captures->open.items[i].has_ended;
    }
    return have;
}

/* Slow. */
static berth_status settle(berth_manager *manager)
{
    berth_captures *captures = &manager->captures;
    bool goes_on = !have_all_ended(captures);
    if (!goes_on && manager->pool.is_quiet) {
        bool lingers = false;
        berth_status status = is_any_capturing(&manager->pool, &lingers);
        if (status != BERTH_OK || lingers) {
            return status;
        }
        BERTH_TRY(captures->owes_sync ? berth_pool_sync(&manager->pool) : BERTH_OK);
        captures->owes_sync = false;
    }
    forget_ended(captures);
    manager->pool.is_quiet = captures->defers_frees = goes_on;
    berth_manager_gate(manager);
    return berth_captures_sweep(manager);
}

berth_status berth_captures_finish(berth_manager *manager)
{
    const berth_captures *captures = &manager->captures;
    if (manager->pool.is_quiet ? !have_all_ended(captures) : !captures->owes_sweep) {
        return BERTH_OK;
    }
    berth_manager_begin_slow(manager);
    berth_status status = berth_manager_end_slow(manager, settle(manager));
    return manager->pool.is_quiet ? status : BERTH_OK;
}

static berth_status sweep(berth_manager *manager)
{
    berth_captures *captures = &manager->captures;
    /* Guests that are still live go back to being freed at once. */
    BERTH_TRY(berth_graph_pools_have_leaving_guests(&captures->graphs)
                  ? berth_pool_sync(&manager->pool)
                  : BERTH_OK);
    berth_graph_pools_collect(&captures->graphs, &captures->deferred);
    berth_chunk *due = NULL;
    for (berth_chunk **link = &captures->deferred; *link != NULL;) {
        berth_chunk *block = *link;
        if (berth_graph_pools_have_guest(&captures->graphs, block->start)) {
            link = &block->next;
            continue;
        }
        *link = block->next;
        block->next = due;
        due = block;
    }
    /* A graph may have been launched on any stream. */
    berth_status status = due != NULL ? berth_pool_sync(&manager->pool) : BERTH_OK;
    for (berth_chunk *next = NULL; due != NULL; due = next) {
        next = due->next;
        bool was_asleep = false;
        status = status == BERTH_OK
                     ? berth_sleep_free(manager, due->start, BERTH_OWNER_CAPTURE, &was_asleep)
                     : status;
        if (status == BERTH_OK && !was_asleep) {
            status = berth_manager_free_now(manager, due->start);
        }
        if (status == BERTH_OK) {
            berth_heap_free(&manager->heap, due, sizeof(*due));
        } else {
            due->next = captures->deferred;
            captures->deferred = due;
        }
    }
    return status == BERTH_OK ? berth_registered_sweep(manager) : status;
}

berth_status berth_captures_sweep(berth_manager *manager)
{
    berth_status status = manager->captures.defers_frees ? BERTH_OK : sweep(manager);
    manager->captures.owes_sweep = status != BERTH_OK;
    return status;
}

static berth_status begin(berth_manager *manager, uint64_t capture_id, berth_stream *stream)
{
    berth_captures *captures = &manager->captures;
    const berth_device *device = manager->pool.device;
    if (device->table.stream_is_capturing == NULL) {
        return BERTH_FAIL(BERTH_ERR_UNSUPPORTED, "the device %s has no captures", device->name);
    }
    if (berth_manager_has(manager, BERTH_MANAGER_CHECK_GUARDS)) {
        return BERTH_FAIL(BERTH_ERR_UNSUPPORTED, "guards cannot be checked in a capture");
    }
    berth_graph_pool *graph = NULL;
    BERTH_TRY(stream != NULL ? berth_manager_resolve(manager, &stream) : BERTH_OK);
    BERTH_TRY(BERTH_ARRAY_RESERVE(&manager->heap, &captures->open, captures->open.count + 1));
    BERTH_TRY(manager->pool.is_quiet ? settle(manager) : BERTH_OK);
    captures->defers_frees = true;
    berth_manager_gate(manager);
    berth_status status = manager->pool.is_quiet ? BERTH_OK : make_quiet(manager);
    status =
        status == BERTH_OK ? berth_graph_pools_get(&captures->graphs, capture_id, &graph) : status;
    if (status != BERTH_OK) {
        berth_failure failure;
        berth_failure_keep(&failure, status);
        manager->pool.is_quiet = captures->defers_frees = captures->open.count != 0;
        berth_manager_gate(manager);
        berth_captures_sweep(manager);
        return berth_failure_raise(&failure);
    }
    graph->references++;
    graph->users++;
    captures->open.items[captures->open.count++] =
        (berth_open_capture){graph, stream, berth_thread_id()};
    forget_ended(captures);
    return BERTH_OK;
}

berth_status berth_capture_begin(berth_manager *manager, uint64_t capture_id, berth_stream *stream)
{
    BERTH_TRY(berth_manager_enter_frozen(manager));
    return berth_manager_leave_frozen(
        manager, manager->paging.pager == NULL
                     ? begin(manager, capture_id, stream)
                     : BERTH_FAIL(BERTH_ERR_UNSUPPORTED, "a manager that pages takes no captures"));
}

/* Once the call has taken effect, what it could not free is left to the next sweep. */
static berth_status end(berth_manager *manager, uint64_t capture_id)
{
    berth_open_capture *found = NULL;
    for (size_t i = 0; i < manager->captures.open.count; i++) {
        berth_open_capture *open = &manager->captures.open.items[i];
        if (open->graph->id == capture_id && !open->has_ended &&
            (found == NULL || open->thread == berth_thread_id())) {
            found = open;
        }
    }
    if (found == NULL) {
        return BERTH_FAIL(BERTH_ERR_NOT_FOUND, "no capture of graph %" PRIu64 " is open",
                          capture_id);
    }
    found->has_ended = true;
    settle(manager);
    return BERTH_OK;
}

berth_status berth_capture_end(berth_manager *manager, uint64_t capture_id)
{
    BERTH_TRY(berth_manager_enter_frozen(manager));
    return berth_manager_leave_frozen(manager, end(manager, capture_id));
}

berth_status berth_capture_release(berth_manager *manager, uint64_t capture_id)
{
    BERTH_TRY(berth_manager_enter_frozen(manager));
    berth_graph_pool *graph = NULL;
    berth_status status = berth_captured_graph(manager, capture_id, &graph);
    if (status == BERTH_OK) {
        graph->references--;
        settle(manager);
    }
    return berth_manager_leave_frozen(manager, status);
}

berth_status berth_captures_wait(berth_manager *manager, berth_stream *stream, berth_stream *other)
{
    berth_pool *pool = &manager->pool;
    bool is_captured = false;
    void *fence = NULL;
    BERTH_TRY(stream->id == 0 ? is_capturing(other, &is_captured) : BERTH_OK);
    if (is_captured) {
        return BERTH_FAIL(BERTH_ERR_ARGUMENT,
                          "the host cannot wait for a stream that is capturing");
    }
    BERTH_TRY(BERTH_POOL_CALL(pool, fence_create, &fence));
    berth_status status = BERTH_POOL_CALL(pool, fence_record, fence, other->native);
    if (status == BERTH_OK) {
        status = stream->id == 0 ? BERTH_POOL_CALL(pool, fence_sync, fence)
                                 : BERTH_POOL_CALL(pool, stream_wait, stream->native, fence);
    }
    berth_failure failure;
    berth_failure_keep(&failure, status);
    pool->totals.driver_calls++;
    berth_lock_give(&pool->lock);
    berth_device_drop(pool->device, pool->device->table.fence_destroy, fence);
    berth_lock_take(&pool->lock);
    return status == BERTH_OK ? BERTH_OK : berth_failure_raise(&failure);
}

void berth_captures_close(berth_manager *manager)
{
    berth_captures *captures = &manager->captures;
    berth_pool *pool = &manager->pool;
    pool->is_quiet = false;
    if (captures->graphs.first != NULL || captures->deferred != NULL) {
        berth_lock_take(&pool->lock);
        berth_pool_sync(pool);
        berth_lock_give(&pool->lock);
    }
    berth_graph_pools_close(&captures->graphs);
    for (berth_chunk *next = NULL; captures->deferred != NULL; captures->deferred = next) {
        next = captures->deferred->next;
        berth_heap_free(&manager->heap, captures->deferred, sizeof(berth_chunk));
    }
    BERTH_ARRAY_FREE(&manager->heap, &captures->open);
}
