/* Paging over a device's managed memory. The driver serves every access, so all that the pager does
 * here is advice, but for discarding freed pages.
 *
 * A page changes its state when its move is queued, and fences put the moves in order: an eviction
 * follows the page's latest use, on the stream `out`; a load follows whatever freed its frame, on
 * `in`; and a kernel follows the loads of its operands. */
#include "page/state.h"

#include <stdlib.h>

#define FENCES 32768 /* the host waits for the oldest before it records one more */

#define DEVICE_CALL(pager, entry, ...)                                                             \
    ((pager)->device->table.entry((pager)->device->context, __VA_ARGS__))

typedef struct fence {
    void *native;
    uint64_t stream_id;
    bool exists;
} fence;

typedef struct berth_managed_pages {
    void *memory;
    uint64_t memory_bytes;
    berth_pager_stream in, out;
    fence fences[FENCES]; /* by number, in a ring; number 0 is always done */
    uint64_t last_fence;
    /* For each frame that has been used and is free, the fence after which it is; oldest first. */
    uint64_t free_after[FENCES];
    uint64_t first_free, end_free;
    berth_queue victims;    /* scratch */
    uint64_t retired_fence; /* of the free in progress */
} managed_pages;

static berth_status record(berth_pager *pager, berth_pager_stream stream, uint64_t *number)
{
    managed_pages *managed = pager->managed;
    if (stream.id == 0) {
        *number = 0;
        return BERTH_OK;
    }
    fence *next = &managed->fences[(managed->last_fence + 1) % FENCES];
    BERTH_TRY(next->exists ? DEVICE_CALL(pager, fence_sync, next->native)
                           : DEVICE_CALL(pager, fence_create, &next->native));
    next->exists = true;
    BERTH_TRY(DEVICE_CALL(pager, fence_record, next->native, stream.native));
    next->stream_id = stream.id;
    *number = ++managed->last_fence;
    return BERTH_OK;
}

static berth_status wait_for(berth_pager *pager, berth_pager_stream stream, uint64_t number)
{
    const fence *awaited = &pager->managed->fences[number % FENCES];
    if (number == 0 || number + FENCES <= pager->managed->last_fence ||
        awaited->stream_id == stream.id) {
        return BERTH_OK;
    }
    return stream.id == 0 ? DEVICE_CALL(pager, fence_sync, awaited->native)
                          : DEVICE_CALL(pager, stream_wait, stream.native, awaited->native);
}

static void free_frame(berth_pager *pager, uint64_t after)
{
    managed_pages *managed = pager->managed;
    pager->resident--;
    managed->free_after[managed->end_free++ % FENCES] = after;
    uint64_t most = berth_min(berth_policy_room(pager), FENCES);
    managed->first_free = berth_max(managed->first_free, berth_excess(managed->end_free, most));
}

static berth_status move(berth_pager *pager, berth_page *page, berth_pager_stream stream,
                         berth_copy_kind kind)
{
    BERTH_TRY(wait_for(pager, stream, page->moved_fence));
    BERTH_TRY(wait_for(pager, stream, page->freed_fence));
    BERTH_TRY(DEVICE_CALL(pager, prefetch, stream.native, kind,
                          berth_pointer(berth_page_start(pager, page)), pager->page_bytes));
    return record(pager, stream, &page->moved_fence);
}

static berth_status evict(berth_pager *pager, berth_page *page)
{
    BERTH_TRY(wait_for(pager, pager->managed->out, page->used_fence));
    BERTH_TRY(move(pager, page, pager->managed->out, BERTH_COPY_TO_HOST));
    pager->stats.written_bytes += page->state == BERTH_PAGE_DIRTY ? pager->page_bytes : 0;
    berth_policy_note_eviction(pager, page);
    free_frame(pager, page->moved_fence);
    return BERTH_OK;
}

/* A load takes the frame that is free soonest, and a kernel the one that it has just freed. */
static berth_status take_frame(berth_pager *pager, berth_pager_stream stream)
{
    managed_pages *managed = pager->managed;
    berth_page *victim = NULL;
    while (berth_policy_room(pager) == 0 && (victim = berth_policy_victim(pager)) != NULL) {
        BERTH_TRY(evict(pager, victim));
    }
    uint64_t used = managed->end_free - managed->first_free;
    if (used != 0 && stream.id != managed->in.id) {
        BERTH_TRY(wait_for(pager, stream, managed->free_after[(managed->end_free - 1) % FENCES]));
        managed->end_free--;
    } else if (used != 0 && used >= berth_policy_room(pager)) {
        BERTH_TRY(wait_for(pager, stream, managed->free_after[managed->first_free % FENCES]));
        managed->first_free++;
    }
    return BERTH_OK;
}

/* An empty page has nothing to copy, so it does not queue behind the loads. */
static berth_status load(berth_pager *pager, berth_page *page, berth_pager_stream user)
{
    bool is_away = page->state == BERTH_PAGE_AWAY;
    berth_pager_stream stream = is_away || user.id == 0 ? pager->managed->in : user;
    BERTH_TRY(take_frame(pager, stream));
    BERTH_TRY(move(pager, page, stream, BERTH_COPY_TO_DEVICE));
    berth_pager_add_frame(pager);
    pager->stats.read_bytes += is_away ? pager->page_bytes : 0;
    berth_policy_note_load(pager, page, page->holds == 0);
    berth_page_become(pager, page, is_away ? BERTH_PAGE_CLEAN : BERTH_PAGE_DIRTY);
    return BERTH_OK;
}

/* The stream `out` runs in order, so a victim that a queued kernel still uses would hold up all
 * those behind it. The victims for a run therefore leave in the order of their latest uses. */
static berth_status make_room_for(berth_pager *pager, const berth_page_run *run)
{
    uint64_t absent = 0;
    for (uint32_t index = run->first; index < run->end; index++) {
        absent += !berth_page_has_frame(&pager->pages[index]);
    }
    berth_queue *victims = &pager->managed->victims;
    berth_page *page = NULL;
    while (victims->count + berth_policy_room(pager) < absent &&
           (page = berth_policy_victim(pager)) != NULL) {
        page->holds++;
        berth_page_rank(pager, page);
        berth_queue_put(victims, berth_page_index(pager, page), page->used_fence);
    }
    berth_status status = BERTH_OK;
    while (victims->count != 0) {
        page = &pager->pages[berth_queue_first(victims)->item];
        berth_queue_remove(victims, berth_page_index(pager, page));
        page->holds--;
        berth_page_rank(pager, page);
        status = status == BERTH_OK ? evict(pager, page) : status;
    }
    return status;
}

static berth_status managed_bring(berth_pager *pager, const berth_page_hold *hold,
                                  const berth_page_run *run)
{
    BERTH_TRY(make_room_for(pager, run));
    for (berth_page *page = &pager->pages[run->first]; page < &pager->pages[run->end]; page++) {
        BERTH_TRY(berth_page_has_frame(page) ? BERTH_OK : load(pager, page, hold->stream));
        BERTH_TRY(wait_for(pager, hold->stream, page->moved_fence));
        if (run->writes && page->state == BERTH_PAGE_CLEAN) {
            berth_page_become(pager, page, BERTH_PAGE_DIRTY);
        }
    }
    return BERTH_OK;
}

/* A prefetch that fails is made up for by the next announcement, or by the driver. */
static void managed_advance(berth_pager *pager)
{
    berth_page *page = NULL;
    while ((page = berth_policy_next_load(pager)) != NULL &&
           load(pager, page, pager->managed->in) == BERTH_OK) {
    }
}

static berth_status managed_end(berth_pager *pager, const berth_page_hold *hold)
{
    uint64_t used = 0;
    BERTH_TRY(hold->runs != NULL ? record(pager, hold->stream, &used) : BERTH_OK);
    for (const berth_page_run *run = hold->runs; run != NULL; run = run->next) {
        for (uint32_t index = run->first; index < run->end; index++) {
            pager->pages[index].used_fence = used;
        }
    }
    return BERTH_OK;
}

/* The fence of a page's latest free covers its earlier frees, on whatever streams they were. */
static berth_status follow_frees(berth_pager *pager, uint64_t start, uint64_t end,
                                 berth_pager_stream stream)
{
    BERTH_EACH_PAGE(page, pager, start, end) {
        BERTH_TRY(wait_for(pager, stream, page->freed_fence));
    }
    return BERTH_OK;
}

static berth_status managed_admit(berth_pager *pager, const berth_pager_request *request,
                                  uint64_t start, uint64_t new_pages)
{
    (void)new_pages;
    if (request->path != NULL) {
        return BERTH_FAIL(BERTH_ERR_UNSUPPORTED, "only the host's blocks can be backed by a file");
    }
    return follow_frees(pager, start, start + request->bytes, request->stream);
}

static berth_status managed_retire(berth_pager *pager, uint64_t start, uint64_t end,
                                   berth_pager_stream stream)
{
    stream = stream.id != 0 ? stream : pager->managed->out;
    BERTH_TRY(follow_frees(pager, start, end, stream));
    BERTH_EACH_PAGE(page, pager, start, end) {
        if (page->live_bytes == berth_page_share(pager, page, start, end)) {
            BERTH_TRY(wait_for(pager, stream, page->moved_fence));
            BERTH_TRY(DEVICE_CALL(pager, discard, stream.native,
                                  berth_pointer(berth_page_start(pager, page)), pager->page_bytes));
        }
    }
    BERTH_TRY(record(pager, stream, &pager->managed->retired_fence));
    BERTH_EACH_PAGE(page, pager, start, end) {
        page->freed_fence = pager->managed->retired_fence;
    }
    return BERTH_OK;
}

static void managed_vacate(berth_pager *pager, berth_page *page)
{
    bool had_frame = berth_page_has_frame(page);
    berth_page_become(pager, page, BERTH_PAGE_EMPTY);
    if (had_frame) {
        free_frame(pager, pager->managed->retired_fence);
    }
}

static berth_status managed_shrink(berth_pager *pager, uint64_t frames)
{
    berth_page *victim = NULL;
    while (pager->resident > frames && (victim = berth_policy_victim(pager)) != NULL) {
        BERTH_TRY(evict(pager, victim));
    }
    return BERTH_OK;
}

static berth_status managed_open(berth_pager *pager)
{
    managed_pages *managed = pager->managed = calloc(1, sizeof(*managed));
    if (managed == NULL) {
        return BERTH_OUT_OF_HOST_MEMORY();
    }
    BERTH_TRY(berth_queue_open(&managed->victims, pager->page_count, false));
    BERTH_TRY(DEVICE_CALL(pager, stream_create, &managed->in.native));
    managed->in.id = UINT64_MAX;
    BERTH_TRY(DEVICE_CALL(pager, stream_create, &managed->out.native));
    managed->out.id = UINT64_MAX - 1;
    uint64_t bytes = (pager->page_count + 1UL) * pager->page_bytes;
    BERTH_TRY(DEVICE_CALL(pager, managed_alloc, bytes, &managed->memory));
    managed->memory_bytes = bytes;
    pager->start = berth_round_up(berth_address(managed->memory), pager->page_bytes);
    return BERTH_OK;
}

static void managed_close(berth_pager *pager)
{
    managed_pages *managed = pager->managed;
    if (managed == NULL) {
        return;
    }
    const berth_device_table *table = &pager->device->table;
    const berth_pager_stream streams[] = {managed->in, managed->out};
    bool is_done = true;
    for (size_t i = 0; i < BERTH_COUNT(streams) && streams[i].id != 0; i++) {
        uint64_t last = 0;
        is_done &= record(pager, streams[i], &last) == BERTH_OK &&
                   wait_for(pager, (berth_pager_stream){0}, last) == BERTH_OK;
        berth_device_drop(pager->device, table->stream_destroy, streams[i].native);
    }
    for (size_t i = 0; i < FENCES; i++) {
        if (managed->fences[i].exists) {
            berth_device_drop(pager->device, table->fence_destroy, managed->fences[i].native);
        }
    }
    /* Memory that work may still be using is better lost than freed. */
    if (managed->memory_bytes != 0 && is_done) {
        DEVICE_CALL(pager, managed_free, managed->memory, managed->memory_bytes);
    }
    berth_queue_close(&managed->victims);
    free(managed);
}

const berth_page_backend berth_managed_backend = {
    .open = managed_open,
    .close = managed_close,
    .admit = managed_admit,
    .vacate = managed_vacate,
    .bring = managed_bring,
    .advance = managed_advance,
    .shrink = managed_shrink,
    .end = managed_end,
    .retire = managed_retire,
};
