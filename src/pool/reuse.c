/* Who may reuse freed memory, and when.
 *
 * By default any stream may, once it is ordered after the stream that freed the memory. Where
 * streams are separate, work that the pool has never heard of may still use the memory, on any
 * stream. The program promises only that the freeing stream waits for that work. So every other
 * stream, and the host, must see all of the device's work pass the free first. */
#include "pool/pool.h"

/* A new fence takes a card some microseconds to reach, even when nothing is in front of it. */
#define QUERIES_OF_AN_IDLE_DEVICE 32

bool berth_reuse_is_ready(const berth_stream *taker, const berth_span *span)
{
    const berth_pool *pool = taker->pool;
    BERTH_ASSERT_LOCKED(pool);
    const berth_stream *owner = berth_span_stream(pool, span);
    if (!pool->separates_streams) {
        return berth_order_is_ready(taker, owner, span->epoch);
    }
    return taker == owner || owner->id == 0 || berth_reuse_is_past(pool, span->epoch);
}

berth_status berth_reuse_await(berth_stream *taker, const berth_span *span)
{
    berth_pool *pool = taker->pool;
    if (!pool->separates_streams) {
        return berth_order_after(taker, berth_span_stream(pool, span), span->epoch);
    }
    return berth_reuse_is_ready(taker, span) ? BERTH_OK : berth_pool_sync(pool);
}

static berth_status query(berth_pool *pool)
{
    berth_device_order *order = &pool->device_order;
    bool is_done = false;
    if (order->done < order->fenced) {
        BERTH_TRY(BERTH_POOL_CALL(pool, fence_query, order->fence, &is_done));
    }
    order->done = is_done ? berth_max(order->done, order->fenced) : order->done;
    return BERTH_OK;
}

/* A device may refuse the fence, for now or for good. Its work then counts as pending. */
static berth_status record(berth_pool *pool)
{
    berth_device_order *order = &pool->device_order;
    if (!order->has_fence) {
        BERTH_TRY(BERTH_POOL_CALL(pool, fence_create, &order->fence));
        order->has_fence = true;
    }
    uint64_t closed = pool->epoch++;
    pool->totals.fence_records++;
    if (BERTH_POOL_CALL(pool, fence_record_all, order->fence) == BERTH_OK) {
        order->fenced = closed;
    }
    return BERTH_OK;
}

/* A fence that is still pending stays put: moved on at every poll, it would never be done. */
static berth_status poll(berth_pool *pool, unsigned queries)
{
    const berth_device_order *order = &pool->device_order;
    if (!pool->separates_streams || pool->is_quiet ||
        pool->device->table.fence_record_all == NULL) {
        return BERTH_OK;
    }
    BERTH_TRY(query(pool));
    if (order->done >= order->fenced) {
        BERTH_TRY(record(pool));
        for (unsigned i = 0; i < queries && order->done < order->fenced; i++) {
            BERTH_TRY(query(pool));
        }
    }
    return BERTH_OK;
}

berth_status berth_reuse_poll(berth_pool *pool)
{
    BERTH_ASSERT_SLOW(pool);
    return poll(pool, 1);
}

bool berth_reuse_finds_device_idle(berth_pool *pool)
{
    BERTH_ASSERT_SLOW(pool);
    uint64_t now = pool->epoch;
    return poll(pool, QUERIES_OF_AN_IDLE_DEVICE) == BERTH_OK && berth_reuse_is_past(pool, now);
}

void berth_reuse_note_free(berth_pool *pool, uint32_t owner_id, const berth_users *users)
{
    BERTH_ASSERT_LOCKED(pool);
    BERTH_EACH_USER(id, users) {
        if (id != owner_id) {
            berth_users_add(&pool->users_of_frees, id);
        }
    }
}

/* Without its event, a user's work is polled by the stream's own fence, which may cover more. */
void berth_reuse_record_events(berth_pool *pool)
{
    BERTH_ASSERT_LOCKED(pool);
    if (berth_users_next(&pool->users_of_frees, 0) == 0) {
        return;
    }
    berth_users users = pool->users_of_frees;
    pool->users_of_frees = (berth_users){{0}};
    if (!berth_pool_try_begin_slow(pool)) {
        return;
    }
    BERTH_EACH_USER(id, &users) {
        berth_stream *user = pool->streams[id];
        if (user->phase == BERTH_STREAM_OPEN && !pool->is_quiet) {
            berth_stream_hold(user);
            berth_order_record_event(user);
            berth_stream_release(user, BERTH_OK);
        }
    }
    berth_pool_end_slow(pool, BERTH_OK);
}
