/* How much to hold: the record of recent steps, when to grow, and when to give memory back.
 *
 * The manager shrinks only when the peak of live bytes has fallen. So steps that repeat never set
 * it off, however much their fragmentation makes it hold. */
#include "manager/manager.h"

#define ALLOCS_PER_TICK 1024
/* A burst is a peak that stands this share, and two pages, above the window's. */
#define BURST_SHARE 8
#define MOST_ROUNDS_PER_SLOT 256
/* Steps count as no longer marked once one has taken this many ticks more than is usual. */
#define UNMARKED_TICKS 64

/* Held bytes may pass the live peak by a share, the slack, before idle pages are moved instead.
 * Remapping that goes on widens the slack, so it dies out. A capacity is a budget to be used. */
#define LEAST_SLACK 0.01
#define LEAST_SLACK_UNDER_CAPACITY 1.0
#define SLACK_PER_RESTLESS_ROUND 0.05
#define SLACK_AT_ONE_TURNOVER 0.1 /* once the peak's worth has moved; it rises by the 4th power */
#define MOST_SLACK 8.0
#define SLACK_PAGES 2

uint64_t berth_history_growth_allowed(const berth_manager *manager, uint64_t bytes)
{
    const berth_pool *pool = &manager->pool;
    const berth_history *history = &manager->history;
    uint64_t peak = berth_max(berth_history_peak(manager), pool->live_bytes + bytes);
    double turnover = (double)(pool->totals.remapped_bytes - history->remapped_at_shrink) /
                      (double)berth_max(peak, 1);
    double slack = pool->capacity_bytes == UINT64_MAX ? LEAST_SLACK : LEAST_SLACK_UNDER_CAPACITY;
    slack += SLACK_PER_RESTLESS_ROUND * (double)history->restless_rounds;
    slack += SLACK_AT_ONE_TURNOVER * turnover * turnover * turnover * turnover;
    if (slack >= MOST_SLACK) {
        return UINT64_MAX;
    }
    uint64_t allowed = peak + (uint64_t)((double)peak * slack) + SLACK_PAGES * pool->page_bytes;
    return berth_excess(allowed, pool->totals.held_bytes);
}

void berth_history_forget_remapping(berth_manager *manager)
{
    manager->history.remapped_at_shrink = manager->pool.totals.remapped_bytes;
    manager->history.remapped_at_round = manager->pool.totals.remapped_bytes;
    manager->history.restless_rounds = 0;
}

void berth_history_fold(berth_manager *manager)
{
    berth_pool *pool = &manager->pool;
    berth_history *history = &manager->history;
    uint64_t peak = pool->recent_peak_bytes;
    pool->totals.peak_live_bytes = berth_max(pool->totals.peak_live_bytes, peak);
    history->peaks[history->slot] = berth_max(history->peaks[history->slot], peak);
    history->high_bytes = berth_max(history->high_bytes, peak);
    pool->recent_peak_bytes = pool->live_bytes;
}

static bool stands_out(const berth_pool *pool, uint64_t peak, uint64_t usual)
{
    return peak > usual + usual / BURST_SHARE + 2 * pool->page_bytes;
}

/* Most of the waiting is done here, ahead of the slow lock, where it holds up no other thread. */
static berth_status wait_for_idle_pages(berth_pool *pool)
{
    for (uint32_t id = 1; id < pool->stream_count; id++) {
        const berth_span *idle = berth_bins_find(&pool->streams[id]->bins, 2 * pool->page_bytes);
        if (idle != NULL) {
            BERTH_TRY(berth_order_after(berth_pool_host(pool), pool->streams[id], idle->epoch));
        }
    }
    return BERTH_OK;
}

/* The host has to wait for parked memory before it can tell which pages are idle. Slow. */
static berth_status release_idle(berth_manager *manager, uint64_t keep_bytes, uint64_t floor_bytes,
                                 bool from_plan)
{
    berth_pool *pool = &manager->pool;
    if (pool->is_quiet) {
        return BERTH_OK;
    }
    berth_sleep_sweep(manager);
    berth_status status = berth_captures_sweep(manager);
    if (status == BERTH_OK && pool->totals.held_bytes > keep_bytes) {
        status = berth_parked_adopt_all(berth_pool_host(pool));
    }
    if (status == BERTH_OK && from_plan) {
        status = berth_pinned_trim(&manager->tiers);
    }
    if (status == BERTH_OK && from_plan && pool->loan.is_out) {
        /* The plan keeps its addresses. */
        berth_loan_recall(pool);
        status = pool->has_pages ? berth_pages_shrink(pool, keep_bytes)
                                 : berth_regions_free_segments(pool, keep_bytes, 0);
        berth_learning_renew_loan(manager);
        manager->was_trimmed = true;
    }
    return status == BERTH_OK ? berth_shortage_shrink(manager, keep_bytes, floor_bytes) : status;
}

berth_status berth_history_release_idle(berth_manager *manager, uint64_t keep_bytes)
{
    return release_idle(manager, keep_bytes, 0, true);
}

static berth_status give_back(berth_manager *manager, uint64_t keep_bytes, uint64_t floor_bytes,
                              bool from_plan)
{
    berth_pool *pool = &manager->pool;
    if (pool->has_pages && pool->totals.held_bytes > keep_bytes) {
        BERTH_TRY(wait_for_idle_pages(pool));
    }
    berth_manager_begin_slow(manager);
    return berth_manager_end_slow(manager,
                                  release_idle(manager, keep_bytes, floor_bytes, from_plan));
}

/* Closes the round, and returns the window's peak. */
static uint64_t advance_window(berth_manager *manager)
{
    const berth_pool *pool = &manager->pool;
    berth_history *history = &manager->history;
    berth_history_fold(manager);
    history->restless_rounds += pool->totals.remapped_bytes != history->remapped_at_round &&
                                history->high_bytes == history->high_at_round;
    history->remapped_at_round = pool->totals.remapped_bytes;
    history->high_at_round = history->high_bytes;

    uint64_t recent = 0;
    for (size_t i = 0; i < BERTH_WINDOW_SLOTS; i++) {
        recent = berth_max(recent, history->peaks[i]);
    }
    if (++history->rounds_in_slot >= history->rounds_per_slot) {
        history->rounds_in_slot = 0;
        history->slot = (history->slot + 1) % BERTH_WINDOW_SLOTS;
        history->peaks[history->slot] = 0;
    }
    return recent;
}

static void end_round(berth_manager *manager)
{
    berth_pool *pool = &manager->pool;
    berth_history *history = &manager->history;
    uint64_t recent = advance_window(manager);
    /* A burst that comes back is part of the program's rhythm, so the window widens to span it. */
    if (history->given_up_bytes != 0 && !stands_out(pool, history->given_up_bytes, recent)) {
        history->given_up_bytes = 0;
        history->rounds_per_slot = berth_min(2 * history->rounds_per_slot, MOST_ROUNDS_PER_SLOT);
    }
    if (berth_manager_has(manager, BERTH_MANAGER_KEEP_MEMORY) ||
        !stands_out(pool, history->high_bytes, recent)) {
        return;
    }
    uint64_t burst = history->high_bytes;
    const berth_layout *plan = manager->learner.follower.layout;
    /* A plan may lie in a segment that was sized for the burst, and is learned again. */
    bool may_hold_segment =
        !pool->has_pages && pool->totals.held_bytes > manager->options.segment_bytes;
    if (plan != NULL && (may_hold_segment || stands_out(pool, plan->peak_bytes, recent))) {
        berth_learner_abandon(&manager->learner, BERTH_LEARNING_MEMORY_UNUSED);
    }
    history->high_bytes = recent;
    uint64_t keep_bytes = berth_round_up(recent, pool->page_bytes);
    berth_shortage_review(manager);
    /* A segment that was sized for the burst goes even if a smaller one must take its place. */
    uint64_t floor_bytes = manager->options.segment_bytes != 0 ? recent : 0;
    berth_learning_update_loan(manager);
    if (give_back(manager, keep_bytes, floor_bytes, false) == BERTH_OK) {
        history->given_up_bytes = burst;
        berth_history_forget_remapping(manager);
    } else {
        /* Nobody asked for this, so nobody hears that it failed. The next round tries again. */
        history->high_bytes = berth_max(history->high_bytes, burst);
    }
}

void berth_history_tick(berth_manager *manager)
{
    berth_pool *pool = &manager->pool;
    berth_history *history = &manager->history;
    history->next_tick = pool->allocs + ALLOCS_PER_TICK;
    berth_shortage_review(manager);
    berth_blocks_rehash(pool);
    history->ticks_in_step++;
    if (pool->totals.steps == 0 ||
        history->ticks_in_step > 2 * history->most_ticks_in_step + UNMARKED_TICKS) {
        end_round(manager);
    }
}

berth_status berth_step(berth_manager *manager)
{
    BERTH_TRY(berth_manager_enter_settled(manager));
    if (manager->captures.defers_frees) {
        return berth_manager_leave(manager, BERTH_OK); /* a step that is captured does not run */
    }
    berth_history *history = &manager->history;
    history->most_ticks_in_step = berth_max(history->most_ticks_in_step, history->ticks_in_step);
    history->ticks_in_step = 0;
    manager->pool.totals.steps++;
    berth_swapping_end_step(manager);
    berth_learning_end_step(manager);
    end_round(manager);
    berth_events_send(manager, &(berth_event){.kind = BERTH_EVENT_STEP});
    return berth_manager_leave(manager, BERTH_OK);
}

berth_status berth_trim(berth_manager *manager, uint64_t keep_bytes)
{
    BERTH_TRY(berth_manager_enter_settled(manager));
    berth_status status = give_back(manager, keep_bytes, 0, true);
    uint64_t rest = berth_excess(keep_bytes, manager->pool.totals.held_bytes);
    BERTH_TRY(berth_manager_leave(manager, status));
    if (manager->paging.pager != NULL) {
        berth_pager_trim(manager->paging.pager, rest);
    }
    return BERTH_OK;
}

static berth_status set_capacity(berth_manager *manager, uint64_t bytes)
{
    berth_pool *pool = &manager->pool;
    uint64_t capacity = 0;
    BERTH_TRY(berth_paging_split_capacity(manager, bytes, &capacity));
    if (pool->totals.held_bytes > capacity && pool->live_bytes <= capacity) {
        BERTH_TRY(berth_history_release_idle(manager, capacity));
    }
    if (pool->totals.held_bytes > capacity) {
        return BERTH_FAIL(
            BERTH_ERR_NO_MEMORY, "the capacity cannot be %s: %s is live, and %s is held",
            BERTH_SIZE(bytes), BERTH_SIZE(pool->live_bytes), BERTH_SIZE(pool->totals.held_bytes));
    }
    if (manager->paging.pager != NULL) {
        berth_lock_give(&pool->lock);
        BERTH_TRY(berth_pool_relock(pool, berth_pager_set_capacity(manager->paging.pager, bytes)));
    }
    pool->past_capacity_bytes = berth_max(pool->past_capacity_bytes, pool->capacity_bytes);
    pool->capacity_bytes = capacity;
    manager->options.capacity_bytes = bytes;
    berth_shortage_review(manager);
    return BERTH_OK;
}

berth_status berth_manager_set_capacity(berth_manager *manager, uint64_t bytes)
{
    BERTH_TRY(berth_manager_enter_settled(manager));
    berth_manager_begin_slow(manager);
    return berth_manager_leave(manager,
                               berth_manager_end_slow(manager, set_capacity(manager, bytes)));
}
