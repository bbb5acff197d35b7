/* The pager's invariants. */
#include "page/state.h"

#define REQUIRE(condition)                                                                         \
    if (!(condition)) {                                                                            \
        return BERTH_FAIL(BERTH_ERR_INVARIANT, "the pager breaks the rule `%s`", #condition);      \
    }

typedef struct totals {
    uint64_t live_bytes, used_pages;
    uint64_t in_state[BERTH_PAGE_STATES];
} totals;

static bool is_queued(const berth_pager *pager, const berth_page *page, berth_page_queue queue)
{
    return berth_queue_has(&pager->queues[queue], berth_page_index(pager, page));
}

static berth_status check_page(const berth_pager *pager, const berth_page *page, totals *found)
{
    uint64_t start = berth_page_start(pager, page);
    uint64_t end = start + pager->page_bytes;
    uint64_t live_bytes = 0;
    for (const berth_segment *segment = berth_segment_in(pager, start, end); segment != NULL;
         segment = berth_segment_in(pager, segment->range.end, end)) {
        REQUIRE(segment->block_start <= segment->range.start)
        REQUIRE(segment->range.end <= segment->block_end)
        REQUIRE(berth_ranges_first(&pager->holes, segment->range.start, segment->range.end) == NULL)
        live_bytes += berth_page_share(pager, page, segment->range.start, segment->range.end);
    }
    REQUIRE(page->live_bytes == live_bytes)
    REQUIRE(page->state != BERTH_PAGE_IDLE)
    bool may_go = page->holds == 0 && !page->is_recent;
    bool is_clean = page->state == BERTH_PAGE_CLEAN || page->state == BERTH_PAGE_SAVING;
    REQUIRE(is_queued(pager, page, BERTH_QUEUE_CLEAN_LATEST) == (may_go && is_clean))
    REQUIRE(is_queued(pager, page, BERTH_QUEUE_DIRTY_EARLIEST) ==
            (may_go && page->state == BERTH_PAGE_DIRTY))
    REQUIRE(!is_queued(pager, page, BERTH_QUEUE_TO_LOAD) || !berth_page_has_frame(page))
    found->live_bytes += live_bytes;
    found->used_pages++;
    found->in_state[page->state]++;
    return BERTH_OK;
}

static berth_status check(const berth_pager *pager)
{
    uint64_t end = pager->start + pager->page_count * pager->page_bytes;
    totals found = {0};
    for (uint64_t at = pager->start; berth_segment_in(pager, at, end) != NULL;) {
        at = berth_max(at, berth_segment_in(pager, at, end)->range.start);
        BERTH_TRY(check_page(pager, berth_page_at(pager, at), &found));
        at = berth_page_start(pager, berth_page_at(pager, at)) + pager->page_bytes;
    }
    const uint64_t *counted = pager->in_state;
    REQUIRE(found.live_bytes == pager->stats.live_bytes)
    REQUIRE(found.used_pages == pager->used_pages)
    REQUIRE(found.live_bytes + berth_space_free_bytes(pager) == end - pager->start)
    REQUIRE(found.in_state[BERTH_PAGE_AWAY] == counted[BERTH_PAGE_AWAY])
    REQUIRE(found.in_state[BERTH_PAGE_CLEAN] == counted[BERTH_PAGE_CLEAN])
    REQUIRE(found.in_state[BERTH_PAGE_DIRTY] == counted[BERTH_PAGE_DIRTY])
    REQUIRE(pager->queues[BERTH_QUEUE_IDLE].count == counted[BERTH_PAGE_IDLE])
    uint64_t frames = 0;
    for (int state = BERTH_PAGE_LOADING; state < BERTH_PAGE_STATES; state++) {
        frames += counted[state];
    }
    REQUIRE(frames == pager->resident)
    REQUIRE(pager->holds != NULL || pager->held_pages == 0)
    return BERTH_OK;
}

berth_status berth_pager_check(berth_pager *pager)
{
    berth_pager_guard guard;
    berth_pager_enter(pager, &guard);
    return berth_pager_leave(pager, &guard, check(pager));
}
