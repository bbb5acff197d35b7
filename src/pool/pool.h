/* The pool: address ranges, the pages behind them, and the order between streams. It offers the
 * moves; the manager decides which to try.
 *
 * Locks. Every function here is called with `lock` held. No device call is made under it: those
 * marked "Unlocks" give it up meanwhile, and other threads may then allocate and free, so any span
 * that is not claimed may be gone. Those marked "Slow" also need `slow_lock`, which is taken first,
 * and owns the regions, holes, pages and the head of the parked queue. Nobody waits with either
 * lock: a function that is marked "Waits" gives up the slow lock too, so all but the caller's
 * claims may have changed when it returns.
 *
 * Order. A free stamps its span with the pool's epoch and files it under the stream, which can
 * reuse it at once. Recording a fence closes the epoch. So the fast path never calls the device,
 * and a fence is recorded only when another stream, or the host, wants the memory. */
#ifndef BERTH_POOL_POOL_H
#define BERTH_POOL_POOL_H
#include "pool/state.h"

static inline bool berth_pool_is_slow(const berth_pool *pool)
{
    return pool->slow_owner == berth_thread_id();
}

#define BERTH_ASSERT_LOCKED(pool)                                                                  \
    BERTH_ASSERT(atomic_load_explicit(&(pool)->lock.taken, memory_order_relaxed) != 0)
#define BERTH_ASSERT_SLOW(pool) (BERTH_ASSERT_LOCKED(pool), BERTH_ASSERT(berth_pool_is_slow(pool)))

static inline berth_status berth_pool_relock(berth_pool *pool, berth_status status)
{
    berth_lock_take(&pool->lock);
    return status;
}

/* Calls an entry of the device's table. Unlocks, and evaluates the arguments while unlocked. */
#define BERTH_POOL_CALL(pool, entry, ...)                                                          \
    ((pool)->totals.driver_calls++, berth_lock_give(&(pool)->lock),                                \
     berth_pool_relock(pool, (pool)->device->table.entry((pool)->device->context, __VA_ARGS__)))

static inline bool berth_gate_has(const berth_pool *pool, berth_gate_reason reason)
{
    return (pool->gate.reasons & reason) != 0;
}

/* The stream as callers see it. */
static inline berth_stream *berth_stream_public(berth_stream *stream)
{
    return stream->id != 0 ? stream : NULL;
}

/* 0 for the host. A later stream may get a retired one's number. */
static inline uint32_t berth_stream_id(const berth_stream *stream)
{
    return stream != NULL ? stream->id : 0;
}

static inline berth_stream *berth_pool_host(const berth_pool *pool)
{
    return pool->streams[0];
}

BERTH_INLINE berth_stream *berth_span_stream(const berth_pool *pool, const berth_span *span)
{
    return pool->streams[berth_span_stream_id(span)];
}

/* Bytes that may still be taken from the device. */
static inline uint64_t berth_pool_room(const berth_pool *pool)
{
    return pool->capacity_bytes - pool->totals.held_bytes;
}

/* pool.c. The caller has zeroed the pool and set the fields from `device` to `has_pages`. Open and
 * close take no lock, and close follows even a failed open. */

berth_status berth_pool_open(berth_pool *pool);
void berth_pool_close(berth_pool *pool);
/* Makes sure of `count` spare records. They may be gone once the pool has been unlocked. */
berth_status berth_pool_stock(berth_pool *pool, size_t count);
/* Counts held bytes that came or went. */
void berth_pool_hold(berth_pool *pool, uint64_t gained_bytes, uint64_t lost_bytes);
/* Counts and announces a mapping or segment that came or went. */
void berth_pool_note_mapping(berth_pool *pool, berth_event_kind kind, uint64_t handle,
                             uint64_t address, uint64_t bytes);

/* Fails if a capture is open. */
berth_status berth_pool_refuse_in_capture(const berth_pool *pool, const char *what);

/* locks.c */

/* Takes the lock, unless this thread is inside one of the pool's listeners. Called without it. */
berth_status berth_pool_enter(berth_pool *pool);
/* Adds the slow lock to the lock that is held. It nests. Unlocks, also for as long as another
 * thread is favoured. */
void berth_pool_begin_slow(berth_pool *pool);
/* The same if that takes no waiting, and even while another thread is favoured. */
bool berth_pool_try_begin_slow(berth_pool *pool);
/* Gives the slow lock back, and returns `status`. */
berth_status berth_pool_end_slow(berth_pool *pool, berth_status status);

/* For a call that other threads keep overtaking during its waits. Until the favour ends, the
 * bins serve nobody and no other thread begins a slow call. False if some thread is favoured
 * already. Slow. */
bool berth_pool_begin_favour(berth_pool *pool);
void berth_pool_end_favour(berth_pool *pool);

typedef struct berth_wait {
    unsigned slow_depth;
    uint64_t deadline_ns;
} berth_wait;

/* Gives up both locks, or the one that is held; and takes them again, and returns `status`. */
berth_wait berth_pool_begin_wait(berth_pool *pool);
berth_status berth_pool_end_wait(berth_pool *pool, berth_wait wait, berth_status status);
/* Waits for the next berth_pool_notify(). */
void berth_pool_await_change(berth_pool *pool);
/* The same for a slow call that waits for all the others, and so does not count as suspended. */
void berth_pool_stand_aside(berth_pool *pool);
/* berth_pool_await_change() until a time of berth_now_ns(). False if that has come. Not slow. */
bool berth_pool_await_change_until(berth_pool *pool, uint64_t deadline_ns);

BERTH_INLINE void berth_pool_notify(berth_pool *pool)
{
    berth_condition_notify(&pool->changed);
}

/* These two go round a wait with memory claimed. A request that would fail waits for its end. */
static inline void berth_pool_hold_claim(berth_pool *pool)
{
    pool->waiting_claims++;
}

static inline berth_status berth_pool_release_claim(berth_pool *pool, berth_status status)
{
    pool->waiting_claims--;
    berth_pool_notify(pool);
    return status;
}

/* These two go round a use of the stream's native handle that its owner knows nothing of, and keep
 * the stream from being destroyed. */
static inline void berth_stream_hold(berth_stream *stream)
{
    stream->recording++;
}

static inline berth_status berth_stream_release(berth_stream *stream, berth_status status)
{
    stream->recording--;
    berth_pool_notify(stream->pool);
    return status;
}

/* tags.c */

berth_status berth_tags_check(const berth_pool *pool, berth_tag tag);
berth_status berth_tags_find_or_add(berth_pool *pool, const char *name, berth_tag *out);
const char *berth_tags_name(const berth_pool *pool, berth_tag tag);
void berth_tags_count_alloc(berth_pool *pool, const berth_span *block);
void berth_tags_count_free(berth_pool *pool, const berth_span *block);
/* Verifies that each tag's figures are those of its blocks. */
berth_status berth_tags_check_figures(berth_pool *pool);

/* The record that the sleep feature has for the tag; NULL unless the tag may sleep. */
static inline struct berth_sleep_tag *berth_tags_sleeper(const berth_pool *pool, berth_tag tag)
{
    return tag - 1U < pool->tags.states.room ? pool->tags.states.items[tag - 1].sleeper : NULL;
}

static inline bool berth_tags_is_asleep(const berth_pool *pool, berth_tag tag)
{
    return berth_tags_sleeper(pool, tag) != NULL && pool->tags.states.items[tag - 1].is_asleep;
}

/* listeners.c */

/* There must be room for the listener. */
void berth_listeners_add(berth_pool *pool, berth_listener listener);
berth_status berth_listeners_remove(berth_pool *pool, berth_listener listener);
void berth_events_send_to(berth_pool *pool, berth_listener listener, berth_event *event);
void berth_events_send(berth_pool *pool, berth_event *event);
berth_event berth_block_event(berth_event_kind kind, const berth_span *block, berth_stream *stream);
/* Sends nothing for a buffer's block, since the buffer has events of its own. */
void berth_events_send_block(berth_pool *pool, berth_event_kind kind, const berth_span *block,
                             berth_stream *stream, uint64_t alignment);

/* work.c */

typedef struct berth_work {
    enum { BERTH_WORK_COPY, BERTH_WORK_FILL, BERTH_WORK_CALL } kind;
    berth_copy_kind direction;
    void *target; /* or the task's argument */
    const void *source;
    uint64_t bytes;
    uint8_t value;
    berth_task_fn *task;
} berth_work;

/* Makes `host_work`, if the device has streams and it is not there yet. Unlocks. */
berth_status berth_work_open_host(berth_pool *pool);
/* Waits for the work of the host stream, if a failure has left some queued. Waits. */
berth_status berth_work_await_host(berth_pool *pool);
/* Queues the work. On the host stream, which must be open, it is done on return. Waits. */
berth_status berth_work_submit(berth_pool *pool, berth_stream *stream, const berth_work *work);
/* The same, after opening the host stream if need be. Waits. */
berth_status berth_work_queue(berth_pool *pool, berth_stream *stream, const berth_work *work);

/* order.c */

/* Whether `waiter` may use, with no more waiting, what `owner` freed in `epoch`. */
bool berth_order_is_ready(const berth_stream *waiter, const berth_stream *owner, uint64_t epoch);
/* Orders `waiter` after that work. Unlocks; waits if `waiter` is the host. */
berth_status berth_order_after(berth_stream *waiter, berth_stream *owner, uint64_t epoch);
/* Records the stream's fence, unless the stream is the host or has been retired. Unlocks. */
berth_status berth_order_fence(berth_stream *stream);
/* Orders `waiter` after all the work queued so far on `owner`. Unlocks; waits if `waiter` is the
 * host. */
berth_status berth_order_catch_up(berth_stream *waiter, berth_stream *owner);
/* Returns an epoch that stands for the work queued so far. A wait for it then waits for no later
 * work, unless that could not be arranged. Slow; unlocks. */
uint64_t berth_order_record_event(berth_stream *stream);
/* Finds out, without waiting, whether the stream's work up to `epoch` is done. Unlocks. */
berth_status berth_order_poll(berth_stream *stream, uint64_t epoch);

/* Whether the stream is being captured. Unlocks. */
berth_status berth_order_is_capturing(berth_stream *stream, bool *is);
/* berth_order_catch_up() with a fence of its own, which may be captured. Unlocks, and waits
 * as that does. */
berth_status berth_order_catch_up_in_capture(berth_stream *waiter, berth_stream *owner);

/* reuse.c. A span here is free, reserved or claimed. */

/* Where streams are separate: whether no work at all can still use what was freed in the epoch. */
static inline bool berth_reuse_is_past(const berth_pool *pool, uint64_t epoch)
{
    return epoch <= pool->device_order.done || pool->is_quiet;
}

/* Whether `taker` may have the span with no more waiting. The host takes what is to be unmapped. */
bool berth_reuse_is_ready(const berth_stream *taker, const berth_span *span);

/* Whether the policy may choose the span to unmap. Without separate streams, that may take a wait.
 */
static inline bool berth_reuse_may_unmap(const berth_pool *pool, const berth_span *span)
{
    return !pool->separates_streams || berth_reuse_is_ready(berth_pool_host(pool), span);
}

/* Waits until it may: in its own order, or where streams are separate, for the whole device. */
berth_status berth_reuse_await(berth_stream *taker, const berth_span *span);
/* Where streams are separate: finds out, without waiting, how far the whole device has come. Slow;
 * unlocks. */
berth_status berth_reuse_poll(berth_pool *pool);
/* The same, and says whether all work that was queued before the call is done. */
bool berth_reuse_finds_device_idle(berth_pool *pool);
/* At the free of a block with several users, all but its owner are owed an event, so that the work
 * which they queue later does not hold the memory back. */
void berth_reuse_note_free(berth_pool *pool, uint32_t owner_id, const berth_users *users);
/* Records those events, once no record names the freed block any more. Unlocks. */
void berth_reuse_record_events(berth_pool *pool);

/* streams.c */

/* Turns NULL into the host, and refuses a stream that is retired or another manager's. */
berth_status berth_pool_resolve(berth_pool *pool, berth_stream **stream);

/* The exact figure that the pool's `size_classes` bounds. */
uint8_t berth_stream_size_class(const berth_stream *stream);
/* The lowest id from `id` on of a stream that may have a free span of `bytes`, or the count of
 * streams. It passes over the others eight at a time. */
uint32_t berth_pool_next_owner(berth_pool *pool, uint32_t id, uint64_t bytes);

#define BERTH_EACH_OWNER(id, pool, bytes)                                                          \
    for (uint32_t id = berth_pool_next_owner(pool, 0, bytes); (id) < (pool)->stream_count;         \
         (id) = berth_pool_next_owner(pool, (id) + 1, bytes))

/* `native` is NULL to create the stream. Slow; unlocks. */
berth_status berth_pool_add_stream(berth_pool *pool, void *const *native, bool may_vanish,
                                   berth_stream **out);
/* Waits, for the threads that are using the stream's native handle. */
berth_status berth_pool_retire_stream(berth_stream *stream);
/* Waits for every stream. Says whether their work is known to be done. */
bool berth_pool_drain(berth_pool *pool);
/* Waits for the whole device, or if that has no way to, for every stream. */
berth_status berth_pool_sync(berth_pool *pool);
/* Drains the streams, and destroys them. Waits. */
bool berth_pool_close_streams(berth_pool *pool);

/* parked.c */

/* Frees a span that its own stream, and `users` unless NULL, may still be using. Takes `users`. */
void berth_pool_release(berth_pool *pool, berth_span *span, berth_users *users);
/* Files the oldest parked spans that no longer need any new wait. Where streams are separate, each
 * goes back to its own stream. Slow; unlocks. */
berth_status berth_parked_collect(berth_stream *stream);
/* Orders the stream after the oldest parked span, and files the span there. If the host has had to
 * wait for that, it files nothing, and the caller looks again. Where streams are separate, the wait
 * is for the whole device. Slow; waits. */
berth_status berth_parked_adopt_oldest(berth_stream *stream);
/* The same for the oldest that overlaps the range; there must be one. Slow; waits. */
berth_status berth_parked_adopt_first_in(berth_stream *stream, uint64_t start, uint64_t end);
/* Files every span that is parked now under the stream. Slow; waits. */
berth_status berth_parked_adopt_all(berth_stream *stream);

/* claim.c */

/* Sets aside the free spans and holes of the extent, reserved or not, and widens it to whole pages
 * in holes. */
berth_status berth_claim(berth_pool *pool, berth_extent *extent);
/* Puts each claimed span back where it came from. */
void berth_claim_undo(berth_pool *pool, const berth_extent *claim);
/* Orders the stream after all work on the claim. Waits. */
berth_status berth_claim_order(berth_pool *pool, const berth_extent *claim, berth_stream *stream);
/* Makes one span of the claim's `bytes` from `start`, and puts back the rest. It has no holes. */
berth_status berth_claim_keep(berth_pool *pool, const berth_extent *claim, uint64_t start,
                              uint64_t bytes, berth_span **out);
/* Cuts a claimed span down to `bytes`, if it is longer. The rest stays claimed. */
berth_status berth_claim_split(berth_pool *pool, berth_span *span, uint64_t bytes);
/* Claims a place of free spans, orders the stream after their work, and makes one span of them.
 * Waits. */
berth_status berth_claim_for(berth_stream *stream, berth_extent place, berth_span **out);
/* Merges a claimed span with the one on its right, which the stream has been ordered after. */
void berth_claim_join(berth_pool *pool, berth_span *span, const berth_stream *stream);
/* Files a claimed span as free under its stream, or as a hole, merged with neighbours of that kind.
 * In a reserved range it becomes reserved instead. */
void berth_pool_file(berth_pool *pool, berth_span *span);
/* The same for mapped memory that the stream last used in `epoch`. */
void berth_pool_shelve(berth_pool *pool, berth_span *span, uint32_t stream_id, uint64_t epoch);

/* reservation.c; reservation.h has the fast path. */

/* Takes the vacant memory in `reservation.ranges` off the pool's lists. A range that is in no
 * region is left out. Slow. */
berth_status berth_reservation_make(berth_pool *pool);
/* Gives the vacant memory in the reserved ranges back to the pool. Linear in their spans. Slow. */
void berth_reservation_cancel(berth_pool *pool);
/* Whether the reservation is made, and the span lies wholly in one of its ranges. */
bool berth_reservation_covers(const berth_pool *pool, const berth_span *span);
/* The span that holds the address, or NULL. O(1) if the block at `neighbour` is next to it. With no
 * block there, it walks from the nearest free span or hole. */
berth_span *berth_reservation_find(berth_pool *pool, uint64_t address, uint64_t neighbour);
/* The lowest hole in the reserved ranges. Linear in their spans. */
berth_extent berth_reservation_first_hole(berth_pool *pool);
/* The start of `bytes` of whole pages, a page away from any block and from `others`; 0 if there is
 * no such place. The reservation must not be made. O(spans). */
uint64_t berth_reservation_find_base(const berth_pool *pool, const berth_reserved_ranges *others,
                                     uint64_t bytes);
/* The region that has all of the range, or NULL. */
const berth_region *berth_pool_region_of(const berth_pool *pool, uint64_t start, uint64_t end);

/* search.c and tightest.c. No span is changed; a search that finds nothing leaves `first` NULL.
 * gaps.h says what a gap and a run are, and what it costs to update their index, as most searches
 * do. Where streams are separate, a search of runs or holes finds no place that needs a wait. */

typedef enum berth_effort {
    BERTH_QUICK,          /* bounded work, for the common case */
    BERTH_THOROUGH,       /* finds room wherever there is some; looks at every gap that fits */
    BERTH_WITHOUT_WAITING /* quick, and among holes only where no stream has to be waited for */
} berth_effort;

/* A close fit among the free spans of `owner`. O(1). */
berth_extent berth_search_stream(const berth_stream *owner, const berth_request *request);
/* The tightest run of adjacent free spans that fits, whatever their streams. Slow. */
berth_status berth_search_runs(berth_pool *pool, const berth_request *request, berth_effort effort,
                               berth_extent *found);
/* The place among holes and free spans that needs the fewest pages mapped. Slow. */
berth_status berth_search_holes(berth_pool *pool, const berth_request *request, berth_effort effort,
                                berth_extent *found);
/* The bytes of the pages that a place needs mapped. */
uint64_t berth_search_bytes_to_map(const berth_pool *pool, const berth_extent *place);
/* The place in the shortest gap between blocks, mapped or not, at the end of it that leaves the
 * fewest bytes in partly used pages. Open space, and gaps that need a wait, do not count. If
 * `groups_small`, a small block only goes beside another: beside a large one, it would hold its
 * page down alone once that one is freed. */
berth_status berth_search_tightest(berth_pool *pool, const berth_request *request,
                                   bool groups_small, berth_extent *found);
/* The highest place in a run, or with `may_map` in a gap. Slow. */
berth_status berth_search_highest(berth_pool *pool, const berth_request *request, bool may_map,
                                  berth_extent *found);
/* Fills pool->runs with the runs that have a span of `least_bytes`, from up to `most_spans` spans
 * of each stream. Slow. */
berth_status berth_search_list_runs(berth_pool *pool, uint64_t least_bytes, size_t most_spans);
/* The longest row of free, reserved and parked spans. It walks the parked ones, and all spans while
 * a plan has ranges reserved. It may overwrite the thread's message. */
uint64_t berth_search_largest_gap(berth_pool *pool);

/* largest.c */

/* The largest listed blocks, largest and then lowest first, and their count. O(blocks) the first
 * time, and after many blocks of such sizes have come or gone; otherwise O(1). */
size_t berth_largest_blocks(berth_pool *pool, const berth_span *blocks[BERTH_SHORTAGE_HOLDERS]);
berth_status berth_largest_check(const berth_pool *pool);

/* regions.c. All unlock, all but the last are slow, and freeing segments waits. */

/* Reserves addresses for at least `bytes`. */
berth_status berth_regions_reserve(berth_pool *pool, uint64_t bytes);
/* Adds a segment, as free memory of the stream. */
berth_status berth_regions_add_segment(berth_pool *pool, berth_stream *stream, uint64_t bytes);
/* Frees idle segments until at most `keep_bytes` are held, but never goes under `floor_bytes`. */
berth_status berth_regions_free_segments(berth_pool *pool, uint64_t keep_bytes,
                                         uint64_t floor_bytes);
berth_status berth_regions_unreserve_empty(berth_pool *pool);
/* Gives every region back, whatever is in it. */
void berth_regions_close(berth_pool *pool);

/* pages.c. All unlock, all but the last are slow, and the first two wait. Where streams are
 * separate, an idle page counts only once berth_reuse_is_ready() gives it to the host. */

/* Maps the holes of a claim: with up to `new_bytes` of new pages, then idle ones, then more new
 * ones. What it maps belongs to `stream`. After a failure the claim is still there to undo. */
berth_status berth_pages_fill(berth_pool *pool, const berth_extent *claim, berth_stream *stream,
                              uint64_t new_bytes);
/* Moves the pages under a claimed span, with their bytes, into a claimed hole of its size. The
 * device has `remap`. */
berth_status berth_pages_move(berth_pool *pool, berth_span *source, berth_span *hole,
                              const berth_stream *stream);
/* Whether spare and idle pages add up to `bytes`. It does not unlock. */
bool berth_pages_are_ready(berth_pool *pool, uint64_t bytes);
/* On the host: gives the kernel the memory of the free ranges in pages that blocks hold down. */
berth_status berth_pages_discard_stranded(berth_pool *pool);
/* Releases idle pages, highest first, until at most `keep_bytes` are held. */
berth_status berth_pages_shrink(berth_pool *pool, uint64_t keep_bytes);
/* Unmaps a sleeping span that no work is using. Its pages become spare. */
berth_status berth_pages_put_to_sleep(berth_pool *pool, berth_span *span);
/* Unmaps and releases every page, whatever is on it. */
void berth_pages_close(berth_pool *pool);

/* fork.c. Both slow, for a device whose memory is the host's. */

/* Leaves the idle pages out of the coming fork. */
void berth_pool_withhold_idle(const berth_pool *pool);
/* Undoes that, in the parent and in the child. */
void berth_pool_end_withholding(const berth_pool *pool);

/* table.c */

/* The block at the address, of whatever owner, and also if it sleeps; or NULL. Of a captured
 * graph's chunk and the block that is cut from its start, it gives the second. */
berth_span *berth_blocks_look_up(const berth_pool *pool, uint64_t address);
/* The same among the blocks that walks and tags count, so it gives the chunk. */
berth_span *berth_blocks_look_up_listed(const berth_pool *pool, uint64_t address);
/* berth_blocks_look_up() for a block that does not sleep. BERTH_ERR_ADDRESS says what the address
 * is instead. */
berth_status berth_blocks_find(const berth_pool *pool, uint64_t address, berth_span **block);
/* The pointer that leads to this very record, since two may have one address. */
berth_span **berth_blocks_link_to(const berth_pool *pool, const berth_span *block);
/* Enters a record of its owner's in the address table, or takes it out. */
void berth_blocks_add_foreign(berth_pool *pool, berth_span *block);
void berth_blocks_remove_foreign(berth_pool *pool, berth_span *block);
/* Visits every record in the address table: pass NULL for the first. */
berth_span *berth_blocks_next_record(const berth_pool *pool, const berth_span *block);
/* Visits the blocks that walks and tags count. */
berth_span *berth_blocks_next_listed(const berth_pool *pool, const berth_span *block);
/* Visits the blocks in the regions. */
berth_span *berth_blocks_next(const berth_pool *pool, const berth_span *block);
/* Grows the table of blocks if it is crowded, a few thousand buckets a call. A table that cannot
 * grow is only slower. */
void berth_blocks_rehash(berth_pool *pool);

void berth_blocks_close(berth_pool *pool);

/* blocks.c */

/* One block of a layout. The blocks' extents tile the span that they are cut from. */
typedef struct berth_part {
    uint64_t bytes, front, requested;
} berth_part;

/* Sets aside the records that berth_blocks_publish() may need, safe from other threads. */
berth_status berth_blocks_prepare(berth_pool *pool, size_t count, berth_span **records);
void berth_blocks_unprepare(berth_pool *pool, berth_span *records);
/* Turns a claimed span into blocks of `stream`, and uses up `records`. Cannot fail. */
void berth_blocks_publish(berth_pool *pool, berth_span *span, berth_stream *stream, berth_mark mark,
                          const berth_part *parts, size_t count, berth_span *records);
berth_status berth_blocks_add_user(berth_pool *pool, berth_span *block, berth_stream *stream);
/* Keeps the fast path from freeing the block. */
void berth_blocks_mark(berth_span *block);
/* Marks the block as kept, with no streams: its keeper sees to the work on it. */
void berth_blocks_keep(berth_pool *pool, berth_span *block);
/* The block's own stream, and those that use it too. */
berth_users berth_blocks_users(const berth_span *block);
/* Makes sure that berth_blocks_free() has its records, until the pool is next unlocked. */
berth_status berth_blocks_prepare_free(berth_pool *pool, const berth_span *block);
void berth_blocks_free(berth_pool *pool, berth_span *block);
/* Turns a marked block into a claimed span that `stream` last used in `epoch`. The block is then
 * absent: it counts as neither live nor freed. */
void berth_blocks_lift(berth_pool *pool, berth_span *block, const berth_stream *stream,
                       uint64_t epoch);
/* Makes a claimed span the block that was absent. */
void berth_blocks_return(berth_pool *pool, berth_span *span, berth_stream *stream, berth_mark mark,
                         uint64_t requested);

/* Makes a piece at `start` of a claimed span, or of one that is shared already. Uses a spare
 * record. */
berth_span *berth_blocks_add_piece(berth_pool *pool, berth_span *span, uint64_t start,
                                   berth_stream *stream, berth_mark mark, const berth_part *part);
/* A piece that sleeps is absent too, but keeps its record and its streams. */
void berth_blocks_put_to_sleep(berth_pool *pool, berth_span *piece);
void berth_blocks_wake(berth_pool *pool, berth_span *piece);

void berth_blocks_free_asleep(berth_pool *pool, berth_span *piece);

static inline void berth_blocks_note_absent_made(berth_pool *pool)
{
    pool->absent++;
    pool->allocs++;
}

static inline void berth_blocks_note_absent_freed(berth_pool *pool)
{
    pool->absent--;
    pool->frees++;
}

static inline uint64_t berth_blocks_count(const berth_pool *pool)
{
    return pool->allocs - pool->frees - pool->absent;
}

/* Takes the retired streams whose work is done off every block. O(blocks). */
void berth_blocks_forget_finished_streams(berth_pool *pool);
static inline berth_mark berth_block_mark(const berth_span *block)
{
    return berth_block_is_bare(block) ? (berth_mark){0} : block->mark;
}

static inline berth_tag berth_block_tag(const berth_span *block)
{
    return berth_block_mark(block).tag;
}

#define BERTH_EACH_BLOCK(block, pool)                                                              \
    for (const berth_span *(block) = berth_blocks_next_listed(pool, NULL); (block) != NULL;        \
         (block) = berth_blocks_next_listed(pool, block))

/* The bytes of the block's extent that lie before its address. */
static inline uint64_t berth_block_front(const berth_span *block)
{
    return berth_span_is(block) == BERTH_SPAN_PIECE ? block->front : 0;
}

/* check.c. Slow. */

berth_status berth_pool_check(const berth_pool *pool);

/* resize.c. The block is one span that only the host uses. `new_bytes` is as for
 * berth_pages_fill(). A failure leaves the block as it was. */

berth_status berth_resize_shrink(berth_pool *pool, berth_span *block, berth_part size);
bool berth_resize_has_room_behind(const berth_pool *pool, const berth_span *block, uint64_t bytes);
/* Into that room. Slow; waits. */
berth_status berth_resize_extend(berth_pool *pool, berth_span *block, berth_part size,
                                 uint64_t new_bytes);
/* The bytes of the block's whole pages, if the device can move those for it; or else 0. */
uint64_t berth_resize_movable_bytes(const berth_pool *pool, const berth_span *block);
/* Grows a block that has such bytes, at another address. Slow; waits. */
berth_status berth_resize_move(berth_pool *pool, berth_span **block, berth_part size,
                               uint64_t new_bytes);

#endif
