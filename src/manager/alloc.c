/* Allocation: the fast path, and the layout of everything that it does not serve. */
#include "manager/manager.h"
#include "pool/loan.h"

#define PARTS_ON_STACK 16

void berth_manager_lay_out(const berth_manager *manager, const berth_block_order *blocks,
                           berth_part *parts, berth_request *request)
{
    const berth_alloc_options *options = blocks->options;
    const uint64_t *sizes = blocks->sizes;
    size_t count = blocks->count;
    uint64_t grain = manager->pool.grain;
    uint64_t spacing = options->alignment != 0 ? options->alignment : grain;
    bool guarded = (options->flags & BERTH_ALLOC_COMMUNICATION) != 0;
    uint64_t guard = guarded ? manager->options.guard_bytes : 0;
    request->alignment = berth_max(spacing, grain);
    uint64_t total = 0;
    for (size_t i = 0; i < count; i++) {
        if (sizes[i] > BERTH_MAX_BYTES || total > BERTH_MAX_BYTES) {
            request->bytes = berth_add_saturating(total, sizes[i]);
            return;
        }
        uint64_t front = i == 0 ? berth_round_up(guard, request->alignment) : 0;
        uint64_t end = total + front + sizes[i];
        if (i + 1 < count) {
            end = berth_round_up(end + (sizes[i] == 0), blocks->is_packed ? 1 : spacing);
        } else if (guarded) {
            end = berth_round_up(end, grain) + guard;
        } else {
            end = berth_round_up(berth_max(end + manager->options.tail_bytes, total + 1), grain);
        }
        parts[i] = (berth_part){.bytes = end - total, .front = front, .requested = sizes[i]};
        total = end;
    }
    request->bytes = total;
}

/* The blocks of one call, from their layout to their publication. */
typedef struct order {
    berth_request request;
    const berth_alloc_options *options;
    berth_owner owner;
    const berth_part *parts;
    size_t count;
    uint64_t address;
    berth_span *records, *span;
    bool is_planned, is_exempt;
} order;

/* The stream's own free memory needs no waiting, and so no slow lock. */
static berth_status take_own(berth_pool *pool, order *wanted)
{
    berth_extent place = berth_search_stream(wanted->request.stream, &wanted->request);
    if (place.first != NULL) {
        BERTH_TRY(berth_claim(pool, &place));
        wanted->span = place.first;
    }
    return BERTH_OK;
}

static berth_status take_planned(berth_manager *manager, order *wanted)
{
    berth_slot slot = berth_learner_suggest(&manager->learner, &wanted->request, wanted->count);
    berth_learning_update_loan(manager);
    wanted->is_exempt = slot.key != 0 && slot.address == 0;
    if (slot.address != 0) {
        const berth_layout *plan = manager->learner.follower.layout;
        if (slot.address >= BERTH_NO_SITE && plan != NULL) {
            slot.address += plan->site - BERTH_NO_SITE; /* which it has only now */
        }
        if (slot.address % wanted->request.alignment == 0) {
            BERTH_TRY(berth_shortage_take_slot(manager, &wanted->request, slot, &wanted->span));
        }
        wanted->is_planned = wanted->span != NULL;
        manager->learner.stats.blocked_allocs += wanted->is_planned ? 0 : wanted->count;
    }
    return BERTH_OK;
}

static berth_status take_span(berth_manager *manager, order *wanted)
{
    bool long_lived = (wanted->options->flags & BERTH_ALLOC_LONG_LIVED) != 0;
    bool checked = berth_manager_has(manager, BERTH_MANAGER_CHECK_GUARDS);
    bool is_possible = wanted->request.bytes <= BERTH_MAX_BYTES;
    berth_request request = wanted->request;
    if (checked) {
        request.stream = berth_pool_host(&manager->pool); /* which fills the guards */
    }
    if (manager->swapping.is_following && wanted->address == 0) {
        long_lived = true; /* which keeps it at the top, out of the schedule's way */
    }
    if (wanted->address != 0 && wanted->address % request.alignment == 0 && !checked) {
        BERTH_TRY(berth_shortage_take_slot(
            manager, &request, (berth_slot){.address = wanted->address}, &wanted->span));
        wanted->is_planned = wanted->span != NULL && wanted->owner != BERTH_OWNER_CAPTURE;
    } else if (berth_learner_is_following(&manager->learner) && !long_lived && is_possible &&
               wanted->owner != BERTH_OWNER_CAPTURE) {
        BERTH_TRY(take_planned(manager, wanted));
    }
    if (wanted->span == NULL && !long_lived && !checked && !manager->careful &&
        manager->buffers.frozen == 0 && is_possible) {
        BERTH_TRY(take_own(&manager->pool, wanted));
    }
    if (wanted->span != NULL) {
        return BERTH_OK;
    }
    berth_manager_begin_slow(manager);
    berth_status status = berth_shortage_find_room(manager, &request,
                                                   long_lived          ? BERTH_NEED_LONG_LIVED
                                                   : wanted->is_exempt ? BERTH_NEED_FORESEEN
                                                                       : BERTH_NEED_PLAIN,
                                                   &wanted->span);
    if (status == BERTH_OK && checked) {
        status = berth_guards_fill(manager, wanted->span, wanted->parts, wanted->count);
    }
    return berth_manager_end_slow(manager, status);
}

static berth_status place_blocks(berth_manager *manager, order *wanted)
{
    berth_pool *pool = &manager->pool;
    BERTH_TRY(berth_blocks_prepare(pool, wanted->count, &wanted->records));
    berth_status status = take_span(manager, wanted);
    if (status != BERTH_OK) {
        berth_blocks_unprepare(pool, wanted->records);
        return status;
    }
    berth_mark mark = {(uint16_t)wanted->options->tag, (uint16_t)wanted->owner};
    berth_blocks_publish(pool, wanted->span, wanted->request.stream, mark, wanted->parts,
                         wanted->count, wanted->records);
    manager->learner.stats.planned_allocs += wanted->is_planned ? wanted->count : 0;
    return BERTH_OK;
}

BERTH_INLINE berth_note note_of(const berth_request *request, uint64_t address,
                                berth_note_kind kind)
{
    return (berth_note){.kind = (uint8_t)kind,
                        .address = address,
                        .bytes = request->bytes,
                        .stream = (uint16_t)request->stream->id,
                        .alignment_bits = (uint8_t)__builtin_ctzll(request->alignment)};
}

static berth_status alloc_parts(berth_manager *manager, const berth_block_order *blocks,
                                berth_part *parts, void **out)
{
    berth_pool *pool = &manager->pool;
    const berth_alloc_options *options = blocks->options;
    size_t count = blocks->count;
    order wanted = {
        {.stream = options->stream}, options, blocks->owner, parts, count, blocks->address};
    BERTH_TRY(berth_manager_resolve(manager, &wanted.request.stream));
    BERTH_TRY(berth_tags_check(manager, options->tag));
    if (pool->allocs >= manager->history.next_tick) {
        berth_history_tick(manager);
    }
    berth_manager_lay_out(manager, blocks, parts, &wanted.request);
    BERTH_TRY(berth_sleep_dormitory(manager, options->tag) != NULL
                  ? berth_sleep_alloc(manager, blocks, &wanted.request, parts, &wanted.span)
                  : place_blocks(manager, &wanted));
    if (count > PARTS_ON_STACK) {
        berth_blocks_rehash(pool);
    }

    uint64_t start = wanted.span->address;
    for (size_t i = 0; i < count; start += parts[i++].bytes) {
        const berth_span *block = *berth_block_link(pool, start + parts[i].front);
        BERTH_ASSERT(block != NULL);
        berth_tags_count_alloc(manager, block);
        if (berth_learner_is_recording(&manager->learner) && blocks->owner != BERTH_OWNER_CAPTURE &&
            (options->flags & BERTH_ALLOC_LONG_LIVED) == 0) {
            berth_learner_note(&manager->learner,
                               note_of(&wanted.request, block->address,
                                       i == 0 ? BERTH_NOTE_ALLOC : BERTH_NOTE_PART));
        }
        berth_events_send_block(manager, BERTH_EVENT_ALLOC, block, wanted.request.stream,
                                options->alignment);
        out[i] = berth_pointer(block->address);
    }
    return BERTH_OK;
}

berth_status berth_manager_alloc(berth_manager *manager, const berth_block_order *blocks,
                                 void **out)
{
    if (manager->pool.is_quiet) {
        berth_stream *stream = blocks->options->stream;
        berth_graph_pool *graph = NULL;
        BERTH_TRY(berth_manager_resolve(manager, &stream));
        BERTH_TRY(berth_captures_route(manager, stream, &graph));
        if (graph != NULL) {
            return berth_captured_alloc(manager, graph, blocks, out);
        }
    }
    berth_part few[PARTS_ON_STACK];
    if (blocks->count <= BERTH_COUNT(few)) {
        return alloc_parts(manager, blocks, few, out);
    }
    BERTH_ARRAY(berth_part) many = {0};
    BERTH_TRY(BERTH_ARRAY_RESERVE(&manager->heap, &many, blocks->count));
    berth_status status = alloc_parts(manager, blocks, many.items, out);
    BERTH_ARRAY_FREE(&manager->heap, &many);
    return status;
}

static berth_status alloc_list(berth_manager *manager, const uint64_t *sizes, size_t count,
                               const berth_alloc_options *options, void **out)
{
    if (out == NULL) {
        return BERTH_FAIL(BERTH_ERR_ARGUMENT, "an allocation's `out` is NULL");
    }
    BERTH_TRY(berth_manager_enter_settled(manager));
    if (count == 1 && berth_paging_takes(manager, *sizes, options)) {
        return berth_manager_leave(manager, berth_paging_alloc(manager, *sizes, options, out));
    }
    berth_block_order blocks = {sizes, count, options};
    return berth_manager_leave(manager, berth_manager_alloc(manager, &blocks, out));
}

static BERTH_NOINLINE berth_status alloc_slowly(berth_manager *manager, uint64_t bytes,
                                                berth_stream *stream, void **out)
{
    return alloc_list(manager, &bytes, 1, &(berth_alloc_options){.stream = stream}, out);
}

/* This and the next are entered with the lock held, and give it back. */
static BERTH_NOINLINE berth_status alloc_and_record(berth_manager *manager, uint64_t bytes,
                                                    berth_stream *stream, void **out)
{
    berth_pool *pool = &manager->pool;
    berth_stream *own = stream != NULL ? stream : berth_pool_host(pool);
    uint64_t rounded = (bytes + manager->round_up_bytes) & manager->grain_mask;
    const berth_span *block = NULL;
    if (pool->allocs < manager->recorded_until && own->fast_pool == pool &&
        berth_learner_can_note_quickly(&manager->learner)) {
        block = berth_fast_alloc(pool, own, rounded, bytes);
    }
    if (block == NULL) {
        berth_lock_give(&pool->lock);
        return alloc_slowly(manager, bytes, stream, out);
    }
    berth_request request = {own, rounded, pool->grain};
    berth_learner_note_quickly(&manager->learner,
                               note_of(&request, block->address, BERTH_NOTE_ALLOC));
    *out = berth_pointer(block->address);
    berth_lock_give(&pool->lock);
    return BERTH_OK;
}

static BERTH_NOINLINE berth_status alloc_by_plan(berth_manager *manager, uint64_t bytes,
                                                 berth_stream *stream, void **out)
{
    berth_pool *pool = &manager->pool;
    berth_stream *own = stream != NULL ? stream : berth_pool_host(pool);
    berth_follower *follower = &manager->learner.follower;
    const berth_slot *slot = follower->next;
    uint64_t rounded = (bytes + manager->round_up_bytes) & manager->grain_mask;
    if (BERTH_LIKELY(
            pool->allocs < manager->planned_until && own->fast_pool == pool &&
            slot->key == berth_request_key(rounded, own->id) &&
            ((berth_thread_id() ^ follower->thread) & follower->thread_mask) == 0 &&
            berth_loan_fast_alloc(pool, own->id, slot->address, slot->neighbour, rounded, bytes))) {
        void *address = berth_pointer(slot->address);
        follower->next = slot + 1;
        manager->learner.stats.planned_allocs++;
        berth_lock_give(&pool->lock);
        *out = address;
        return BERTH_OK;
    }
    return alloc_and_record(manager, bytes, stream, out);
}

berth_status berth_alloc(berth_manager *manager, uint64_t bytes, berth_stream *stream, void **out)
{
    if (BERTH_UNLIKELY(manager == NULL || out == NULL ||
                       bytes - 1 >=
                           atomic_load_explicit(&manager->most_fast_bytes, memory_order_relaxed) ||
                       !berth_lock_try(&manager->pool.lock))) {
        return alloc_slowly(manager, bytes, stream, out);
    }
    berth_pool *pool = &manager->pool;
    if (pool->allocs >= manager->fast_until) {
        return alloc_by_plan(manager, bytes, stream, out);
    }
    berth_stream *own = stream != NULL ? stream : berth_pool_host(pool);
    if (BERTH_LIKELY(own->fast_pool == pool)) {
        uint64_t rounded = (bytes + manager->round_up_bytes) & manager->grain_mask;
        const berth_span *block = berth_fast_alloc(pool, own, rounded, bytes);
        if (BERTH_LIKELY(block != NULL)) {
            void *address = berth_pointer(block->address);
            berth_lock_give(&pool->lock);
            *out = address;
            return BERTH_OK;
        }
    }
    berth_lock_give(&pool->lock);
    return alloc_slowly(manager, bytes, stream, out);
}

berth_status berth_alloc_options_read(berth_alloc_options *own, const berth_alloc_options *options)
{
    BERTH_TRY(berth_struct_read(own, sizeof(*own), options, "berth_alloc_options"));
    if (own->alignment != 0 &&
        (!berth_is_power_of_two(own->alignment) || own->alignment > BERTH_MAX_BYTES)) {
        return BERTH_FAIL(BERTH_ERR_ARGUMENT,
                          "the alignment %" PRIu64 " is not a power of two up to %s",
                          own->alignment, BERTH_SIZE(BERTH_MAX_BYTES));
    }
    return berth_flags_check(own->flags, BERTH_ALLOC_LONG_LIVED | BERTH_ALLOC_COMMUNICATION,
                             "berth_alloc_options");
}

berth_status berth_alloc_with(berth_manager *manager, uint64_t bytes,
                              const berth_alloc_options *options, void **out)
{
    BERTH_REQUIRE(manager);
    berth_alloc_options own;
    BERTH_TRY(berth_alloc_options_read(&own, options));
    if (own.flags == 0 && own.tag == 0 && own.alignment <= manager->pool.grain) {
        return berth_alloc(manager, bytes, own.stream, out);
    }
    return alloc_list(manager, &bytes, 1, &own, out);
}

berth_status berth_alloc_contiguous(berth_manager *manager, const uint64_t *sizes, size_t count,
                                    const berth_alloc_options *options, void **out)
{
    BERTH_REQUIRE(manager);
    berth_alloc_options own;
    BERTH_TRY(berth_alloc_options_read(&own, options));
    if (count == 0) {
        return BERTH_OK;
    }
    BERTH_REQUIRE(sizes);
    return alloc_list(manager, sizes, count, &own, out);
}
