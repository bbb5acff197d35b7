/* Making room by moving buffers and by evicting them: the last remedies for a shortage. Each
 * decides whether it will work before it touches anything. */
#include "policy/policy.h"

/* The window to evict is looked for around this many of the farthest storages, and around as many
 * free ranges. Only if none of those has one is all of the pool surveyed. */
#define WINDOW_SEEDS 32
#define FREE_SEED_SHARE 4 /* of the request, that a free range must have to be a seed */
#define ENOUGH_CELLS 4096
/* Among more blocks than this, a request looks first for moves near the largest gaps, this many
 * times its size to each side, and takes those if they move no more than as many times its size. */
#define MOST_BLOCKS_SURVEYED 2048
#define NEAR_SIZES 4

berth_status berth_policy_choose_copy_stream(berth_policy *policy, berth_stream **stream)
{
    if ((*stream)->id == 0 || (*stream)->may_vanish || policy->pool->device->table.copy == NULL) {
        BERTH_TRY(berth_tiers_open_streams(policy->tiers));
        *stream = policy->tiers->out;
    }
    return BERTH_OK;
}

/* The span at the move's target, if the move can still be made; else NULL. */
static berth_span *find_target(berth_pool *pool, const berth_move *move, uint64_t latest)
{
    const berth_storage *storage = move->storage;
    if (!berth_storage_can_move(storage) || storage->address != move->from ||
        berth_residency_is_in_transfer(storage->state)) {
        return NULL;
    }
    /* The block that the move before has put there may be nearer than the surveyed one. */
    uint64_t near = berth_max(latest, move->address) - berth_min(latest, move->address) <
                                berth_max(move->neighbour, move->address) -
                                    berth_min(move->neighbour, move->address) ||
                            berth_blocks_look_up(pool, move->neighbour) == NULL
                        ? latest
                        : move->neighbour;
    berth_span *target = berth_reservation_find(pool, move->address, near);
    uint64_t end = berth_overlap(move->address, move->from, storage->bytes)
                       ? move->from
                       : move->address + storage->bytes;
    const berth_span *span = target;
    while (span != NULL && span->address < end &&
           (berth_span_is(span) == BERTH_SPAN_FREE || berth_span_is(span) == BERTH_SPAN_RESERVED)) {
        span = span->right;
    }
    return span != NULL && span->address >= end ? target : NULL;
}

/* Stops at the first move that another thread has made impossible, and leaves `*is_done` false. */
static berth_status try_moves(berth_policy *policy, const berth_survey *survey,
                              berth_stream *stream, bool *is_done)
{
    berth_buffers *buffers = policy->buffers;
    BERTH_TRY(berth_policy_choose_copy_stream(policy, &stream));
    policy->tiers->stats.compactions++;
    for (size_t i = 0; i < survey->moves.count; i++) {
        const berth_move *move = &survey->moves.items[i];
        berth_storage *storage = move->storage;
        /* If a transfer has failed, the buffer has no copy, or no room; neither stops the others.
         */
        berth_status status = berth_storage_finish_transfer(buffers, storage, false);
        BERTH_TRY(berth_residency_is_in_transfer(storage->state) ? status : BERTH_OK);
        if (storage->block == NULL) {
            continue;
        }
        berth_span *target =
            find_target(policy->pool, move, i != 0 ? move[-1].address : move->from);
        if (target == NULL) {
            return BERTH_OK;
        }
        berth_storage_lock(buffers, storage);
        BERTH_TRY(berth_storage_unlock(
            buffers, storage, berth_storage_move(buffers, storage, target, move->address, stream)));
        policy->tiers->stats.moved_bytes += storage->bytes;
        berth_buffers_announce(buffers, BERTH_EVENT_MOVE, storage);
    }
    *is_done = true;
    return BERTH_OK;
}

static berth_status make_moves(berth_policy *policy, const berth_survey *survey,
                               berth_stream *stream, bool *is_done)
{
    *is_done = survey->moves.count == 0;
    for (size_t i = 0; i < survey->moves.count; i++) {
        berth_storage_hold(survey->moves.items[i].storage);
    }
    berth_status status = *is_done ? BERTH_OK : try_moves(policy, survey, stream, is_done);
    for (size_t i = 0; i < survey->moves.count; i++) {
        berth_storage_release(policy->buffers, survey->moves.items[i].storage, BERTH_OK);
    }
    return status;
}

typedef struct search {
    berth_policy *policy;
    const berth_request *request;
    bool may_remap, may_evict;
    berth_survey survey;
    bool has_helped;
} search;

/* What the request can have of pages besides those that are mapped. A device that has refused one
 * has none, whatever the capacity. */
static uint64_t unmapped_bytes(const search *s)
{
    const berth_pool *pool = s->policy->pool;
    uint64_t room = berth_round_down(berth_pool_room(pool), pool->page_bytes);
    return pool->spare_pages.count * pool->page_bytes + (room < s->request->bytes ? room : 0);
}

static berth_status choose_near_moves(search *s)
{
    uint64_t most_bytes = NEAR_SIZES * s->request->bytes;
    BERTH_TRY(berth_survey_take_near_gaps(&s->survey, s->policy->buffers, most_bytes));
    BERTH_TRY(berth_survey_open_gap(&s->survey, s->request, &s->has_helped));
    s->has_helped &= s->survey.moves.count != 0 && s->survey.moved_bytes <= most_bytes;
    return BERTH_OK;
}

static berth_status choose_fewest_moves(search *s)
{
    const berth_pool *pool = s->policy->pool;
    BERTH_TRY(berth_survey_take(&s->survey, s->policy->buffers));
    if (pool->has_pages && s->may_remap) {
        uint64_t needed =
            berth_excess(berth_round_up(s->request->bytes, pool->page_bytes), unmapped_bytes(s));
        BERTH_TRY(berth_survey_empty_pages(&s->survey, needed, &s->has_helped));
    }
    if (!s->has_helped) {
        s->survey.moves.count = 0;
        BERTH_TRY(berth_survey_open_gap(&s->survey, s->request, &s->has_helped));
    }
    s->has_helped &= s->survey.moves.count != 0;
    return BERTH_OK;
}

static berth_status compact(search *s)
{
    const berth_pool *pool = s->policy->pool;
    uint64_t free_bytes = pool->totals.held_bytes - pool->live_bytes;
    if (pool->device->table.copy == NULL || free_bytes + unmapped_bytes(s) < s->request->bytes) {
        return BERTH_OK;
    }
    BERTH_TRY(berth_blocks_count(pool) > MOST_BLOCKS_SURVEYED ? choose_near_moves(s) : BERTH_OK);
    BERTH_TRY(s->has_helped ? BERTH_OK : choose_fewest_moves(s));
    bool is_done = false;
    return s->has_helped ? make_moves(s->policy, &s->survey, s->request->stream, &is_done)
                         : BERTH_OK;
}

/* Evicts the cells' storages. All the writes start before any is waited for. */
static berth_status evict_cells(search *s, const berth_cell *first, const berth_cell *end)
{
    berth_buffers *buffers = s->policy->buffers;
    for (const berth_cell *cell = first; cell < end; cell++) {
        if (cell->kind == BERTH_CELL_MOVABLE) {
            berth_storage_choose(buffers, cell->storage);
            s->has_helped = true;
        }
    }
    berth_status status = berth_tiers_open_streams(buffers->tiers);
    for (const berth_cell *cell = first; cell < end && status == BERTH_OK; cell++) {
        status = cell->kind == BERTH_CELL_MOVABLE ? berth_storage_save(buffers, cell->storage, true)
                                                  : BERTH_OK;
    }
    for (const berth_cell *cell = first; cell < end; cell++) {
        if (cell->kind == BERTH_CELL_MOVABLE) {
            status = status == BERTH_OK
                         ? berth_storage_evict(buffers, cell->storage, s->request->stream)
                         : status;
            berth_storage_unchoose(buffers, cell->storage);
        }
    }
    return status;
}

static berth_status survey_seeds(search *s, berth_storage *const *seeds, size_t count)
{
    berth_buffers *buffers = s->policy->buffers;
    berth_pool *pool = buffers->pool;
    uint64_t bytes = s->request->bytes + s->request->alignment - pool->grain;
    s->survey.cells.count = 0;
    for (size_t i = 0; i < count && s->survey.cells.count < ENOUGH_CELLS; i++) {
        BERTH_TRY(berth_survey_add_around(&s->survey, buffers, seeds[i]->block, bytes));
    }
    berth_span *gaps[WINDOW_SEEDS];
    size_t gap_count = berth_list_largest_gaps(pool, gaps, WINDOW_SEEDS);
    for (size_t i = 0; i < gap_count && gaps[i]->bytes >= bytes / FREE_SEED_SHARE &&
                       s->survey.cells.count < ENOUGH_CELLS;
         i++) {
        BERTH_TRY(berth_survey_add_around(&s->survey, buffers, gaps[i], bytes));
    }
    return BERTH_OK;
}

static berth_status evict_window(search *s)
{
    berth_buffers *buffers = s->policy->buffers;
    berth_storage *seeds[WINDOW_SEEDS];
    size_t count = berth_victims_list(buffers, false, seeds, WINDOW_SEEDS);
    size_t first = 0;
    size_t end = 0;
    if (count == 0) {
        return BERTH_OK;
    }
    BERTH_TRY(survey_seeds(s, seeds, count));
    if (!berth_survey_find_window(&s->survey, buffers, s->request, &first, &end)) {
        BERTH_TRY(berth_survey_take(&s->survey, buffers));
        berth_survey_find_window(&s->survey, buffers, s->request, &first, &end);
    }
    return end > first ? evict_cells(s, s->survey.cells.items + first, s->survey.cells.items + end)
                       : BERTH_OK;
}

static bool stays(const berth_cell *cell)
{
    return cell->kind == BERTH_CELL_FIXED ||
           (cell->kind == BERTH_CELL_MOVABLE && !berth_storage_can_leave(cell->storage));
}

/* With all gone that can: in the pages that nothing holds down, in one stretch, or in whole
 * segments. */
static bool would_fit_in_the_end(const search *s)
{
    const berth_pool *pool = s->policy->pool;
    uint64_t page = pool->page_bytes;
    uint64_t whole_bytes = unmapped_bytes(s);
    uint64_t stretch_bytes = 0;
    uint64_t run_start = 0;
    bool is_whole = true;
    bool fits = false;
    for (const berth_cell *cell = s->survey.cells.items;
         cell < s->survey.cells.items + s->survey.cells.count; cell++) {
        stretch_bytes = !berth_cell_is_open(cell)
                            ? 0
                            : stretch_bytes + (stays(cell) ? 0 : berth_cell_bytes(cell));
        fits |= stretch_bytes >= s->request->bytes + s->request->alignment - pool->grain;
        if (cell->kind != BERTH_CELL_WALL && !stays(cell)) {
            continue;
        }
        if (cell > s->survey.cells.items && cell[-1].kind != BERTH_CELL_WALL) {
            whole_bytes += pool->has_pages ? berth_excess(berth_round_down(cell->start, page),
                                                          berth_round_up(run_start, page))
                           : is_whole && !stays(cell) ? cell->start - run_start
                                                      : 0;
        }
        run_start = cell->end;
        is_whole = !stays(cell);
    }
    return fits ||
           whole_bytes >= berth_round_up(s->request->bytes, pool->has_pages ? page : pool->grain);
}

/* Evicts the farthest storages, wherever they lie, until as many bytes are free as the request has.
 */
static berth_status evict_farthest(search *s, bool only_leaving)
{
    berth_buffers *buffers = s->policy->buffers;
    const berth_pool *pool = buffers->pool;
    uint64_t free_bytes = pool->totals.held_bytes - pool->live_bytes + unmapped_bytes(s);
    for (berth_storage *victim = NULL;
         (!s->has_helped || free_bytes < s->request->bytes) &&
         berth_victims_list(buffers, only_leaving, &victim, 1) != 0;) {
        berth_cell cell = {.storage = victim, .kind = BERTH_CELL_MOVABLE};
        free_bytes += victim->bytes;
        BERTH_TRY(evict_cells(s, &cell, &cell + 1));
    }
    return BERTH_OK;
}

/* No window will do, so the room has to come from remapping or from compaction. */
static berth_status evict_anywhere(search *s)
{
    if (!s->may_remap) {
        return BERTH_OK;
    }
    BERTH_TRY(berth_survey_take(&s->survey, s->policy->buffers));
    return would_fit_in_the_end(s) ? evict_farthest(s, false) : BERTH_OK;
}

/* Maps the rest of the capacity behind what is mapped, so that windows can reach into it. */
static berth_status take_the_rest(search *s)
{
    berth_pool *pool = s->policy->pool;
    uint64_t room = berth_round_down(berth_pool_room(pool), pool->page_bytes);
    berth_span *tail = NULL;
    for (berth_span *hole = pool->holes; room != 0 && hole != &pool->holes_end; hole = hole->next) {
        bool is_behind = hole->bytes >= room && berth_span_is(hole->left) != BERTH_SPAN_EDGE;
        tail = is_behind && (tail == NULL || hole->address < tail->address) ? hole : tail;
    }
    if (tail == NULL) {
        return BERTH_OK;
    }
    berth_extent claim = {tail, tail->address, tail->address + room};
    BERTH_TRY(berth_claim(pool, &claim));
    berth_status status = berth_pages_fill(pool, &claim, s->request->stream, room);
    berth_claim_undo(pool, &claim);
    return status == BERTH_ERR_NO_MEMORY ? BERTH_OK : status;
}

static berth_status try_in_turn(search *s)
{
    berth_policy *policy = s->policy;
    bool swaps = policy->buffers->may_swap && s->may_evict;
    BERTH_TRY(s->may_evict ? evict_farthest(s, true) : BERTH_OK);
    if (s->has_helped) {
        return BERTH_OK;
    }
    BERTH_TRY(s->may_remap ? BERTH_OK : take_the_rest(s));
    BERTH_TRY(berth_parked_adopt_all(s->request->stream));
    /* Once a program must swap anyway, evicting one window beats compacting. */
    bool evicts_first = swaps && policy->buffers->away_bytes != 0;
    BERTH_TRY(evicts_first ? evict_window(s) : BERTH_OK);
    BERTH_TRY(s->has_helped ? BERTH_OK : compact(s));
    BERTH_TRY(s->has_helped || evicts_first || !swaps ? BERTH_OK : evict_window(s));
    return s->has_helped || !swaps ? BERTH_OK : evict_anywhere(s);
}

berth_status berth_policy_rearrange(berth_policy *policy, const berth_request *request,
                                    bool may_remap, bool may_evict, bool *has_helped)
{
    BERTH_ASSERT_SLOW(policy->pool);
    search s = {policy, request, may_remap, may_evict};
    uint64_t held_bytes = policy->pool->totals.held_bytes;
    berth_status status = try_in_turn(&s);
    berth_survey_free(&s.survey);
    *has_helped = s.has_helped || policy->pool->totals.held_bytes > held_bytes;
    return status;
}

static berth_status compact_on_request(berth_policy *policy, berth_request *request,
                                       berth_survey *survey, bool *is_done)
{
    berth_learner_leave(policy->learner, BERTH_LEARNING_MEMORY_NEEDED);
    berth_learning_renew_reservation(policy);
    BERTH_TRY(berth_policy_choose_copy_stream(policy, &request->stream));
    BERTH_TRY(berth_parked_adopt_all(request->stream));
    BERTH_TRY(berth_survey_take(survey, policy->buffers));
    bool found = true;
    BERTH_TRY(request->bytes == 0 ? berth_survey_close_gaps(survey)
                                  : berth_survey_open_gap(survey, request, &found));
    if (!found) {
        return BERTH_FAIL(BERTH_ERR_NO_MEMORY,
                          "no moves open a gap of %s: %s is free, and %s cannot move",
                          BERTH_SIZE(request->bytes), BERTH_SIZE(survey->free_bytes),
                          BERTH_SIZE(berth_buffers_unmovable_bytes(policy->buffers)));
    }
    return make_moves(policy, survey, request->stream, is_done);
}

berth_status berth_policy_compact(berth_policy *policy, berth_request request)
{
    BERTH_ASSERT_SLOW(policy->pool);
    berth_survey survey = {0};
    berth_status status = BERTH_OK;
    berth_overtaking overtaking = {0};
    for (bool is_done = false; status == BERTH_OK && !is_done;) {
        status = compact_on_request(policy, &request, &survey, &is_done);
        berth_overtaking_note(&overtaking, policy->pool, !is_done);
    }
    berth_survey_free(&survey);
    return berth_overtaking_end(&overtaking, policy->pool, status);
}
