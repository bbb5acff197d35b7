/* The blocks of captured graphs, and other blocks that a capture keeps from being freed. */
#include "features/capture/capture.h"
#include "pool/reservation.h"

static bool is_cut(const berth_span *block)
{
    return block != NULL && berth_span_is(block) == BERTH_SPAN_UNLISTED &&
           block->mark.owner == BERTH_OWNER_CAPTURE;
}

static berth_cut *cut_of(berth_span *record)
{
    return BERTH_CONTAINER(record, berth_cut, record);
}

/* The graph's live block at the address, or NULL. */
static berth_cut *find_cut(const berth_manager *manager, uint64_t address)
{
    berth_span *block = berth_blocks_look_up(&manager->pool, address);
    return is_cut(block) ? cut_of(block) : NULL;
}

/* Makes a live block of a range that idle cuts cover. */
static berth_cut *take_cut(berth_manager *manager, uint64_t start, uint64_t bytes,
                           uint64_t requested)
{
    berth_cut *cut = berth_cuts_take(&berth_captures_of(manager)->graphs, start, bytes);
    cut->record = (berth_span){start, bytes, .requested = requested,
                               .kind = berth_kind(BERTH_SPAN_UNLISTED, cut->kind.stream),
                               .mark = {(uint16_t)cut->kind.tag, BERTH_OWNER_CAPTURE}};
    berth_blocks_add_foreign(&manager->pool, &cut->record);
    berth_blocks_rehash(&manager->pool);
    return cut;
}

/* Whether the stream could have the range with no wait. */
static bool is_vacant(const berth_stream *stream, uint64_t start, uint64_t end)
{
    const berth_span *span = berth_reservation_find(stream->pool, start, 0);
    while (span != NULL && span->address < end &&
           (berth_span_is(span) == BERTH_SPAN_HOLE ||
            (berth_span_is(span) == BERTH_SPAN_FREE && berth_reuse_is_ready(stream, span)))) {
        span = span->right;
    }
    return span != NULL && span->address >= end;
}

static bool splits(const berth_graph_pool *graph)
{
    return (graph->options.flags & BERTH_PRIVATE_POOL_NO_SPLIT) == 0;
}

/* Where the addresses behind the newest chunk are vacant, it takes those, and only what the idle
 * bytes at that chunk's end lack. So the graph's memory is mostly in one piece. */
static berth_block_order next_chunk(berth_manager *manager, const berth_graph_pool *graph,
                                    berth_cut_kind kind, const berth_request *request,
                                    uint64_t *bytes)
{
    berth_pool *pool = &manager->pool;
    berth_block_order order = {bytes, 1, .owner = BERTH_OWNER_CAPTURE};
    *bytes = berth_max(request->bytes, pool->page_bytes);
    if (graph->chunks == NULL || !pool->has_pages || kind.tag != 0 ||
        request->alignment > pool->grain || !splits(graph)) {
        return order;
    }
    uint64_t end = graph->chunks->end;
    const berth_cut *last = berth_cuts_at(&berth_captures_of(manager)->graphs, end - 1);
    bool is_usable = !last->is_live && !last->is_shared && last->kind.tag == 0 &&
                     last->kind.stream == kind.stream;
    uint64_t lacking = berth_excess(request->bytes, is_usable ? end - last->range.start : 0);
    lacking = berth_round_up(end + lacking, pool->page_bytes) - end;
    if (is_vacant(request->stream, end, end + lacking + manager->options.tail_bytes)) {
        *bytes = lacking;
        order.address = end;
    }
    return order;
}

/* In a capture all free memory is ready, and a block on a capturing stream would be a cut. A chunk
 * would also outlast a stream that may vanish. Any other stream takes its chunk with no wait. */
static berth_status take_chunk(berth_manager *manager, berth_graph_pool *graph, berth_cut_kind kind,
                               const berth_request *request, berth_chunk *chunk)
{
    uint64_t bytes = 0;
    void *address = NULL;
    berth_span *block = NULL;
    bool is_hosts = manager->pool.is_quiet || request->stream->may_vanish;
    berth_alloc_options options = {.stream = is_hosts ? NULL : berth_stream_public(request->stream),
                                   .alignment = request->alignment,
                                   .tag = kind.tag};
    berth_block_order order = next_chunk(manager, graph, kind, request, &bytes);
    order.options = &options;
    graph->is_ordered &= !is_hosts;
    BERTH_TRY(berth_manager_alloc(manager, &order, &address));
    berth_blocks_find(&manager->pool, berth_address(address), &block);
    *chunk = (berth_chunk){block->address, berth_span_end(block)};
    return BERTH_OK;
}

static berth_status grow(berth_manager *manager, berth_graph_pool *graph, berth_cut_kind kind,
                         const berth_request *request)
{
    bool has_allocator = berth_graph_pool_has_allocator(graph);
    berth_chunk *chunk = berth_heap_alloc(&manager->heap, sizeof(*chunk));
    berth_cut *record = berth_heap_alloc(&manager->heap, sizeof(*record));
    berth_status status = chunk == NULL || record == NULL ? BERTH_OUT_OF_HOST_MEMORY()
                          : has_allocator ? berth_own_segments_take(manager, graph, request, chunk)
                                          : take_chunk(manager, graph, kind, request, chunk);
    if (status != BERTH_OK) {
        berth_heap_free(&manager->heap, chunk, sizeof(*chunk));
        berth_heap_free(&manager->heap, record, sizeof(*record));
        return status;
    }
    graph->is_ordered &= !has_allocator;
    kind.segment = manager->pool.has_pages && !has_allocator && splits(graph) ? 0 : chunk->start;
    berth_cuts_add_chunk(&berth_captures_of(manager)->graphs, graph, chunk, record, kind);
    return BERTH_OK;
}

/* A private pool first takes back the cuts that other streams are done with. Unlocks. */
static berth_status find_idle(berth_manager *manager, berth_graph_pool *graph, berth_cut_kind kind,
                              const berth_request *request, berth_cut_use use,
                              const berth_cut **out)
{
    bool has_collected = use == BERTH_CUT_CAPTURED;
    while (request->bytes > BERTH_MAX_BYTES || berth_tags_is_asleep(&manager->pool, kind.tag) ||
           (*out = berth_cuts_search(graph, kind, request->bytes, request->alignment)) == NULL) {
        if (has_collected && use == BERTH_CUT_BORROWED) {
            return BERTH_FAIL(BERTH_ERR_NO_MEMORY,
                              "pool %" PRIu64 " has no idle range of %s for this stream", graph->id,
                              BERTH_SIZE(request->bytes));
        }
        /* Growth says why a request is not possible. */
        BERTH_TRY(has_collected ? grow(manager, graph, kind, request)
                                : berth_pending_collect(manager, graph));
        has_collected = true;
    }
    return BERTH_OK;
}

static berth_status cut_out(berth_manager *manager, berth_graph_pool *graph,
                            const berth_block_order *blocks, berth_cut_use use, void **out)
{
    berth_graph_pools *graphs = &berth_captures_of(manager)->graphs;
    const berth_alloc_options *options = blocks->options;
    berth_part part = {0};
    berth_request request = {options->stream};
    BERTH_TRY(berth_pool_resolve(&manager->pool, &request.stream));
    BERTH_TRY(berth_tags_check(&manager->pool, options->tag));
    berth_manager_lay_out(manager, blocks, &part, &request);
    berth_cut_kind kind = {.tag = options->tag, .stream = request.stream->id};
    if (berth_graph_pool_has_allocator(graph)) {
        kind.tag = 0;
        request.alignment = berth_max(options->alignment, 1); /* by default, as its segments are */
    }
    /* Outside a capture, another stream's idle cuts may be those that a graph is launched on. */
    if (use == BERTH_CUT_CAPTURED) {
        berth_cuts_refresh(graphs, graph, kind.stream, manager->pool.separates_streams);
    }
    const berth_cut *idle = NULL;
    BERTH_TRY(find_idle(manager, graph, kind, &request, use, &idle));
    BERTH_TRY(berth_cuts_stock(graphs));
    uint64_t start = berth_round_up(idle->range.start, request.alignment);
    take_cut(manager, start, splits(graph) ? request.bytes : idle->range.end - start,
             blocks->sizes[0]);
    graph->is_ordered &= !manager->pool.is_quiet; /* the stream may be capturing */
    *out = berth_pointer(start);
    return BERTH_OK;
}

berth_status berth_graph_alloc(berth_manager *manager, berth_graph_pool *graph,
                               const berth_block_order *blocks, berth_cut_use use, void **out)
{
    BERTH_ASSERT_LOCKED(&manager->pool);
    if (blocks->count != 1 || blocks->owner != BERTH_OWNER_CALLER ||
        (blocks->options->flags & BERTH_ALLOC_COMMUNICATION) != 0) {
        return BERTH_FAIL(BERTH_ERR_ARGUMENT,
                          use == BERTH_CUT_CAPTURED
                              ? "a capture takes only single blocks without guards: make lists, "
                                "scopes and arenas before it"
                              : "a private pool takes only single blocks without guards");
    }
    graph->users++;
    berth_status status = cut_out(manager, graph, blocks, use, out);
    graph->users--;
    return status;
}

berth_status berth_capture_alloc(berth_manager *manager, uint64_t capture_id, uint64_t bytes,
                                 const berth_alloc_options *options, void **out)
{
    BERTH_REQUIRE(out);
    berth_alloc_options own;
    BERTH_TRY(berth_alloc_options_read(&own, options));
    BERTH_TRY(berth_manager_enter(manager));
    const berth_open_capture *open = berth_captures_of(manager)->open.items;
    size_t left = berth_captures_of(manager)->open.count;
    while (left != 0 && open[left - 1].graph->id != capture_id) {
        left--;
    }
    if (left == 0) {
        return berth_manager_leave(
            manager,
            BERTH_FAIL(BERTH_ERR_NOT_FOUND, "no capture of graph %" PRIu64 " is open", capture_id));
    }
    berth_block_order blocks = {&bytes, 1, &own};
    return berth_manager_leave(manager, berth_graph_alloc(manager, open[left - 1].graph, &blocks,
                                                          BERTH_CUT_CAPTURED, out));
}

static berth_status retain_block(berth_manager *manager, berth_graph_pool *graph, uint64_t address)
{
    BERTH_TRY(berth_map_reserve(&graph->retained, &manager->heap, graph->retained.count + 1));
    berth_map_put(&graph->retained, address, 0);
    return BERTH_OK;
}

/* If the stream is capturing, its graph retains the block at the address. */
static berth_status observe_use(berth_manager *manager, uint64_t address, berth_stream *stream)
{
    BERTH_ASSERT_LOCKED(&manager->pool);
    berth_graph_pool *graph = NULL;
    berth_span *block = NULL;
    const berth_cut *cut = manager->pool.is_quiet ? find_cut(manager, address) : NULL;
    /* While a graph's own capture is open, that graph is taken to be what uses its blocks. */
    BERTH_TRY(cut != NULL && cut->graph->captures != 0
                  ? BERTH_OK
                  : berth_captures_route(manager, stream, &graph));
    if (graph == NULL) {
        return BERTH_OK;
    }
    BERTH_TRY(berth_blocks_find(&manager->pool, address, &block));
    berth_blocks_mark(block);
    return retain_block(manager, graph, address);
}

static void note_use(berth_manager *manager, berth_span *block, berth_stream *stream)
{
    BERTH_ASSERT_LOCKED(&manager->pool);
    (void)manager;
    if (stream->id != 0 && stream->id != berth_span_stream_id(block)) {
        berth_users_add(&cut_of(block)->users, stream->id);
    }
}

static void make_idle(berth_manager *manager, berth_cut *cut)
{
    berth_pool *pool = &manager->pool;
    berth_graph_pools *graphs = &berth_captures_of(manager)->graphs;
    berth_graph_pool *graph = cut->graph;
    /* The work of the cut's stream came after the wait that made the graph fresh. */
    if (graph->is_private && graph->captures == 0) {
        graph->is_fresh = false;
    }
    berth_cuts_refresh(graphs, graph, cut->kind.stream, pool->separates_streams);
    berth_blocks_remove_foreign(pool, &cut->record);
    graph->freed_epoch = pool->epoch;
    bool is_polled = graph->is_private && berth_pending_can_poll(pool, &cut->users);
    berth_cuts_free(graphs, cut, is_polled ? pool->epoch : 0);
    if (cut->is_pending) {
        berth_reuse_note_free(pool, cut->kind.stream, &cut->users);
        berth_reuse_record_events(pool);
    }
}

static berth_status free_cut(berth_manager *manager, berth_span *block)
{
    BERTH_ASSERT_LOCKED(&manager->pool);
    uint64_t address = block->address;
    berth_stream *own = berth_span_stream(&manager->pool, block);
    /* Cuts are not among a stream's blocks, and without any it may be gone. */
    BERTH_TRY(!own->may_vanish || own->blocks != 0 ? observe_use(manager, address, own) : BERTH_OK);
    berth_cut *cut = find_cut(manager, address);
    BERTH_TRY(cut != NULL && cut->graph->is_private
                  ? berth_pending_fence_vanishing(&manager->pool, cut->users)
                  : BERTH_OK);
    if ((cut = find_cut(manager, address)) == NULL) {
        return BERTH_FAIL(BERTH_ERR_ADDRESS, "%p was freed already", berth_pointer(address));
    }
    bool is_released = berth_graph_pool_is_released(cut->graph);
    make_idle(manager, cut);
    if (is_released) {
        berth_pool_begin_slow(&manager->pool);
        berth_pool_end_slow(&manager->pool, berth_captures_sweep(manager));
    }
    return BERTH_OK;
}

/* A cut goes back to its own graph, and a block that sleeps has no memory for a capture to use. */
static bool needs(const berth_manager *manager, const berth_span *block)
{
    bool defers = berth_gate_has(&manager->pool, BERTH_GATE_CAPTURE) &&
                  berth_span_is(block) != BERTH_SPAN_SLEEPING_PIECE;
    return !is_cut(block) && (defers || berth_graph_pools_retain(
                                            &berth_captures_of(manager)->graphs, block->address));
}

static berth_status add_deferred(berth_manager *manager, uint64_t address)
{
    berth_chunk *record = berth_heap_alloc(&manager->heap, sizeof(*record));
    if (record == NULL) {
        return BERTH_OUT_OF_HOST_MEMORY();
    }
    *record = (berth_chunk){address, .next = berth_captures_of(manager)->deferred};
    berth_captures_of(manager)->deferred = record;
    return BERTH_OK;
}

static berth_status keep(berth_manager *manager, uint64_t address)
{
    BERTH_ASSERT_LOCKED(&manager->pool);
    berth_pool *pool = &manager->pool;
    berth_span *block = berth_blocks_look_up(pool, address);
    if (!berth_block_is_foreign(block) || berth_span_is(block) == BERTH_SPAN_EXTERNAL) {
        berth_users users = berth_blocks_users(block);
        BERTH_EACH_USER(id, &users) {
            BERTH_TRY(observe_use(manager, address, pool->streams[id]));
        }
        if ((block = berth_blocks_look_up(pool, address)) == NULL) {
            return berth_blocks_find(pool, address, &block);
        }
    }
    BERTH_TRY(add_deferred(manager, address));
    if (!berth_block_is_foreign(block) && berth_owner_of(manager, block)->forget != NULL) {
        berth_owner_of(manager, block)->forget(manager, block);
    }
    berth_blocks_keep(pool, block);
    pool->has_graphs = true;
    return BERTH_OK;
}

static berth_status list_cuts(berth_manager *manager, uint64_t capture_id, berth_block_list *list)
{
    berth_graph_pool *graph = NULL;
    BERTH_TRY(berth_captures_find_graph(manager, capture_id, &graph));
    const berth_ranges *cuts = &berth_captures_of(manager)->graphs.cuts;
    for (const berth_range *range = berth_ranges_first(cuts, 0, UINT64_MAX); range != NULL;
         range = berth_ranges_first(cuts, range->end, UINT64_MAX)) {
        const berth_cut *cut = (const berth_cut *)range;
        if (cut->graph == graph && cut->is_live) {
            BERTH_TRY(BERTH_ARRAY_RESERVE(&manager->heap, list, list->count + 1));
            list->items[list->count++] = berth_manager_describe(manager, &cut->record);
        }
    }
    return BERTH_OK;
}

berth_status berth_capture_walk(berth_manager *manager, uint64_t capture_id, berth_block_fn *visit,
                                void *user)
{
    BERTH_REQUIRE(visit);
    BERTH_TRY(berth_manager_enter(manager));
    berth_block_list live = {0};
    return berth_manager_visit(manager, list_cuts(manager, capture_id, &live), &live, visit, user);
}

static berth_status revive(berth_manager *manager, uint64_t capture_id, uint64_t start,
                           uint64_t bytes)
{
    berth_graph_pools *graphs = &berth_captures_of(manager)->graphs;
    berth_graph_pool *graph = NULL;
    berth_part part = {0};
    berth_request request = {0};
    BERTH_TRY(berth_captures_find_graph(manager, capture_id, &graph));
    berth_block_order order = {&bytes, 1, &(berth_alloc_options){0}};
    berth_manager_lay_out(manager, &order, &part, &request);
    uint64_t end = berth_add_saturating(start, request.bytes);
    const berth_cut *first = berth_cuts_at(graphs, start);
    for (uint64_t at = start; at < end || at == start;) {
        const berth_cut *cut = berth_cuts_at(graphs, at);
        if (cut == NULL || cut->graph != graph || cut->is_live ||
            start % manager->pool.grain != 0 || cut->kind.segment != first->kind.segment ||
            cut->kind.tag != first->kind.tag) {
            return BERTH_FAIL(BERTH_ERR_ADDRESS, "%s at %p is no idle memory of graph %" PRIu64,
                              BERTH_SIZE(bytes), berth_pointer(start), capture_id);
        }
        at = cut->range.end;
    }
    BERTH_TRY(berth_cuts_stock(graphs));
    berth_cut *cut = take_cut(manager, start, request.bytes, bytes);
    cut->is_shared = true; /* since nobody knows which streams will use it */
    graph->is_ordered = false;
    return BERTH_OK;
}

berth_status berth_capture_revive(berth_manager *manager, uint64_t capture_id, void *address,
                                  uint64_t bytes)
{
    BERTH_TRY(berth_manager_enter(manager));
    return berth_manager_leave(manager, revive(manager, capture_id, berth_address(address), bytes));
}

static berth_status alloc_if_captured(berth_manager *manager, const berth_block_order *blocks,
                                      void **out, bool *is_taken)
{
    BERTH_ASSERT_LOCKED(&manager->pool);
    if (!manager->pool.is_quiet) {
        return BERTH_OK;
    }
    berth_stream *stream = blocks->options->stream;
    berth_graph_pool *graph = NULL;
    BERTH_TRY(berth_pool_resolve(&manager->pool, &stream));
    BERTH_TRY(berth_captures_route(manager, stream, &graph));
    *is_taken = graph != NULL;
    return graph != NULL ? berth_graph_alloc(manager, graph, blocks, BERTH_CUT_CAPTURED, out)
                         : BERTH_OK;
}

static void add_stats(const berth_manager *manager, berth_stats *stats)
{
    const berth_captures *captures = berth_captures_of(manager);
    for (const berth_graph_pool *graph = captures->graphs.first; graph != NULL;
         graph = graph->next) {
        if (!berth_graph_pool_has_allocator(graph)) {
            stats->captured_bytes += graph->chunk_bytes;
            stats->captured_idle_bytes += graph->chunk_bytes - graph->live_bytes;
        }
    }
    stats->open_captures = captures->open.count;
}

static berth_status check(berth_manager *manager)
{
    BERTH_ASSERT_LOCKED(&manager->pool);
    return berth_graph_pools_check(&berth_captures_of(manager)->graphs);
}

const berth_feature berth_capture_feature = {
    .state_bytes = sizeof(berth_captures),
    .free = free_cut,
    .note_use = note_use,
    .alloc = alloc_if_captured,
    .observe_use = observe_use,
    .needs = needs,
    .keep = keep,
    .catch_up = berth_captures_finish,
    .reclaim = berth_captures_reclaim,
    .add_stats = add_stats,
    .check = check,
    .close = berth_captures_close,
    .after_close = berth_own_segments_close,
};
