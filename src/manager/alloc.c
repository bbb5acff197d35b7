/* Allocation: the fast path, and the layout of everything that it does not serve. */
#include "manager/manager.h"
#include "pool/fast.h"

#define PARTS_ON_STACK 16

/* Lays out the blocks and their padding. `request->bytes` exceeds BERTH_MAX_BYTES if they do. */
static void lay_out(const berth_manager *manager, const uint64_t *sizes, size_t count,
                    const berth_alloc_options *options, berth_part *parts, berth_request *request)
{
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
            end = berth_round_up(end + (sizes[i] == 0), spacing);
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

/* The stream's own free memory needs no waiting, and so no slow lock. */
static berth_status take_own(berth_pool *pool, const berth_request *request, berth_span **out)
{
    berth_extent place = berth_search_stream(request->stream, request);
    if (place.first != NULL) {
        BERTH_TRY(berth_claim(pool, &place));
    }
    *out = place.first;
    return BERTH_OK;
}

static berth_status place_blocks(berth_manager *manager, const berth_request *request,
                                 const berth_alloc_options *options, const berth_part *parts,
                                 size_t count, uint64_t *start)
{
    berth_pool *pool = &manager->pool;
    bool long_lived = (options->flags & BERTH_ALLOC_LONG_LIVED) != 0;
    berth_span *records = NULL;
    berth_span *span = NULL;
    berth_status status = BERTH_OK;
    if (!long_lived && request->bytes <= BERTH_MAX_BYTES && !manager->careful) {
        BERTH_TRY(berth_blocks_prepare(pool, count, &records));
        status = take_own(pool, request, &span);
    }
    if (status == BERTH_OK && span == NULL) {
        berth_blocks_unprepare(pool, records);
        records = NULL;
        berth_manager_begin_slow(manager);
        status = berth_blocks_prepare(pool, count, &records);
        if (status == BERTH_OK) {
            status = berth_shortage_find_room(manager, request, long_lived, &span);
        }
        berth_manager_end_slow(manager, status);
    }
    if (status != BERTH_OK) {
        berth_blocks_unprepare(pool, records);
        return status;
    }
    *start = span->address;
    berth_blocks_publish(pool, span, request->stream, options->tag, parts, count, records);
    return BERTH_OK;
}

static berth_status fill_guards(berth_manager *manager, const berth_part *parts, size_t count,
                                uint64_t start)
{
    berth_status status = BERTH_OK;
    uint64_t at = start;
    for (size_t i = 0; i < count && status == BERTH_OK; at += parts[i++].bytes) {
        status = berth_guards_fill(manager, *berth_block_link(&manager->pool, at + parts[i].front));
    }
    if (status == BERTH_OK) {
        return BERTH_OK;
    }
    berth_failure failure;
    berth_failure_keep(&failure, status);
    for (size_t i = 0; i < count; start += parts[i++].bytes) {
        berth_manager_free_block(manager, start + parts[i].front);
    }
    return berth_failure_raise(&failure);
}

static berth_status alloc_parts(berth_manager *manager, const uint64_t *sizes, size_t count,
                                const berth_alloc_options *options, berth_part *parts, void **out)
{
    berth_pool *pool = &manager->pool;
    berth_request request = {.stream = options->stream};
    BERTH_TRY(berth_manager_resolve(manager, &request.stream));
    BERTH_TRY(berth_tags_check(manager, options->tag));
    if (pool->allocs >= manager->history.next_tick) {
        berth_history_tick(manager);
    }
    lay_out(manager, sizes, count, options, parts, &request);
    uint64_t start = 0;
    BERTH_TRY(place_blocks(manager, &request, options, parts, count, &start));

    uint64_t at = start;
    for (size_t i = 0; i < count; at += parts[i++].bytes) {
        const berth_span *block = *berth_block_link(pool, at + parts[i].front);
        berth_tags_count_alloc(manager, block);
        berth_events_send_block(manager, BERTH_EVENT_ALLOC, block, request.stream,
                                options->alignment);
    }
    if (berth_manager_has(manager, BERTH_MANAGER_CHECK_GUARDS)) {
        BERTH_TRY(fill_guards(manager, parts, count, start));
    }
    for (size_t i = 0; i < count; start += parts[i++].bytes) {
        out[i] = berth_pointer(start + parts[i].front);
    }
    return BERTH_OK;
}

static berth_status alloc_list(berth_manager *manager, const uint64_t *sizes, size_t count,
                               const berth_alloc_options *options, void **out)
{
    if (out == NULL) {
        return BERTH_FAIL(BERTH_ERR_ARGUMENT, "an allocation's `out` is NULL");
    }
    BERTH_TRY(berth_manager_enter(manager));
    berth_part few[PARTS_ON_STACK];
    if (count <= BERTH_COUNT(few)) {
        return berth_manager_leave(manager, alloc_parts(manager, sizes, count, options, few, out));
    }
    BERTH_ARRAY(berth_part) many = {0};
    berth_status status = BERTH_ARRAY_RESERVE(&manager->heap, &many, count);
    if (status == BERTH_OK) {
        status = alloc_parts(manager, sizes, count, options, many.items, out);
    }
    BERTH_ARRAY_FREE(&manager->heap, &many);
    return berth_manager_leave(manager, status);
}

static BERTH_NOINLINE berth_status alloc_slowly(berth_manager *manager, uint64_t bytes,
                                                berth_stream *stream, void **out)
{
    return alloc_list(manager, &bytes, 1, &(berth_alloc_options){.stream = stream}, out);
}

berth_status berth_alloc(berth_manager *manager, uint64_t bytes, berth_stream *stream, void **out)
{
    if (BERTH_UNLIKELY(manager == NULL || out == NULL || bytes - 1 >= BERTH_MAX_BYTES ||
                       !berth_lock_try(&manager->pool.lock))) {
        return alloc_slowly(manager, bytes, stream, out);
    }
    berth_pool *pool = &manager->pool;
    berth_stream *own = stream != NULL ? stream : berth_pool_host(pool);
    if (BERTH_LIKELY(pool->allocs < manager->fast_until && own->fast_pool == pool)) {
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

static berth_status read_options(berth_alloc_options *own, const berth_alloc_options *options)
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
    BERTH_TRY(read_options(&own, options));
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
    BERTH_TRY(read_options(&own, options));
    if (count == 0) {
        return BERTH_OK;
    }
    BERTH_REQUIRE(sizes);
    return alloc_list(manager, sizes, count, &own, out);
}
