/* Setting the exact search to work: on a whole problem, or on a part of a plan. */
#include "plan/valleys.h"

#include <string.h>

/* Each step of the search is linear in these, so beyond them it gets nowhere. */
#define MOST_BOXES 3000
#define MOST_BOX_SECTIONS 2000000

#define MOST_IN_WINDOW 256
#define LEAST_REPACK_WORK 2000000
#define TURNS_ONCE_IN 8
#define WANDERS_ONCE_IN 4

bool berth_exact_suits(const berth_model *model)
{
    uint64_t box_sections = 0;
    for (uint32_t i = 0; i < model->count; i++) {
        box_sections += model->items[i].upper - model->items[i].lower;
    }
    return model->count <= MOST_BOXES && box_sections <= MOST_BOX_SECTIONS;
}

/* Some of a plan's items, set loose above the rest. */
typedef struct loose {
    berth_job *job;
    uint64_t *offsets; /* of all items */
    bool *is_loose;
    berth_box *boxes;
    uint64_t *floors;
    uint32_t *section_of; /* for each edge of the model's sections, the packing's */
    berth_packing packing;
} loose;

static berth_status open_loose(loose *l, berth_job *job)
{
    const berth_model *model = job->model;
    l->job = job;
    BERTH_TAKE(&job->scratch, l->offsets, model->count);
    BERTH_TAKE(&job->scratch, l->is_loose, model->count);
    BERTH_TAKE(&job->scratch, l->boxes, berth_min(model->count, MOST_BOXES));
    BERTH_TAKE(&job->scratch, l->floors, 2 * berth_min(model->count, MOST_BOXES) + 1);
    BERTH_TAKE(&job->scratch, l->section_of, model->sections + 1);
    BERTH_TAKEN(&job->scratch);
    return BERTH_OK;
}

/* States the loose items as boxes, with only the edges of time that they have. The other items
 * are the floor. */
static void make_packing(loose *l)
{
    const berth_model *model = l->job->model;
    uint32_t *edges = memset(l->section_of, 0, (model->sections + 1) * sizeof(*edges));
    for (uint32_t i = 0; i < model->count; i++) {
        edges[model->items[i].lower] |= l->is_loose[i];
        edges[model->items[i].upper] |= l->is_loose[i];
    }
    /* From here on, the count of edges at or before each place. */
    for (uint32_t section = 1; section <= model->sections; section++) {
        edges[section] += edges[section - 1];
    }
    uint32_t sections = edges[model->sections] - 1;
    memset(l->floors, 0, sections * sizeof(*l->floors));
    uint32_t count = 0;
    for (uint32_t i = 0; i < model->count; i++) {
        const berth_item *item = &model->items[i];
        uint32_t lower = (uint32_t)berth_excess(edges[item->lower], 1);
        uint32_t upper = (uint32_t)berth_min(edges[item->upper - 1], sections);
        if (l->is_loose[i]) {
            l->boxes[count++] = (berth_box){lower, upper, item->size, item->alignment, item->pin};
            continue;
        }
        for (uint32_t section = lower; section < upper; section++) {
            l->floors[section] = berth_max(l->floors[section], l->offsets[i] + item->size);
        }
        l->job->work += berth_excess(upper, lower);
    }
    l->job->work += 10 * (uint64_t)model->count + 2 * (uint64_t)model->sections;
    l->packing = (berth_packing){l->boxes, count, sections, l->floors};
}

static berth_status repack(loose *l, uint64_t capacity, uint64_t work)
{
    const berth_model *model = l->job->model;
    make_packing(l);
    l->packing.capacity = capacity;
    l->packing.work_limit = berth_add_saturating(l->job->work, work);
    BERTH_TRY(berth_valleys_search(l->job, &l->packing));
    const berth_box *box = l->boxes;
    for (uint32_t i = 0; l->packing.outcome == BERTH_PACKING_FOUND && i < model->count; i++) {
        l->offsets[i] = l->is_loose[i] ? box++->offset : l->offsets[i];
    }
    return BERTH_OK;
}

berth_status berth_exact_run(berth_job *job, uint64_t capacity)
{
    const berth_model *model = job->model;
    loose l;
    BERTH_TRY(open_loose(&l, job));
    memset(l.is_loose, true, model->count);
    BERTH_TRY(repack(&l, capacity, job->work_limit));
    if (l.packing.outcome == BERTH_PACKING_FOUND) {
        berth_job_offer(job, l.offsets);
    } else if (l.packing.outcome == BERTH_PACKING_IMPOSSIBLE && berth_model_is_plain(model)) {
        job->bound = capacity + 1;
    }
    return BERTH_OK;
}

/* A plan, with its items in order of offset, that is being worked down. */
typedef struct descent {
    loose l;
    berth_keyed *order, *spare;
    uint64_t arena;
} descent;

static void sort_by_offset(descent *d)
{
    uint32_t count = d->l.job->model->count;
    for (uint32_t i = 0; i < count; i++) {
        d->order[i] = (berth_keyed){d->l.offsets[i], i};
    }
    berth_sort(d->order, d->spare, count);
    d->l.job->work += 25 * (uint64_t)count;
}

/* Turns the plan upside down, so that its bottom can be worked on too. */
static void turn_over(descent *d)
{
    const berth_model *model = d->l.job->model;
    for (uint32_t i = 0; i < model->count; i++) {
        d->l.offsets[i] = d->arena - d->l.offsets[i] - model->items[i].size;
    }
}

/* Sets loose the items in a window of time, from the top down, and everything above each of them.
 */
static bool loosen(descent *d, uint32_t centre, uint32_t reach, uint32_t wanted)
{
    const berth_model *model = d->l.job->model;
    uint32_t lower = (uint32_t)berth_excess(centre, reach);
    uint32_t upper = centre + reach + 1;
    uint32_t rank = model->count;
    for (uint32_t found = 0; rank > 0 && found < wanted;) {
        const berth_item *item = &model->items[d->order[--rank].index];
        found += item->lower < upper && lower < item->upper;
    }
    /* The window and what is loose so far are one stretch of time, which grows on the way up. */
    memset(d->l.is_loose, false, model->count);
    uint32_t count = 0;
    for (; rank < model->count; rank++) {
        uint32_t i = d->order[rank].index;
        const berth_item *item = &model->items[i];
        if (item->lower < upper && lower < item->upper) {
            d->l.is_loose[i] = true;
            lower = (uint32_t)berth_min(lower, item->lower);
            upper = (uint32_t)berth_max(upper, item->upper);
            count++;
        }
    }
    d->l.job->work += 6 * (uint64_t)model->count;
    return count <= MOST_BOXES;
}

/* A section, at random, in which the plan is at its highest. */
static uint32_t find_summit(descent *d)
{
    berth_job *job = d->l.job;
    const berth_item *summit = job->model->items;
    for (uint32_t i = 0, seen = 0; i < job->model->count; i++) {
        const berth_item *item = &job->model->items[i];
        if (d->l.offsets[i] + item->size == d->arena && berth_job_draw(job, ++seen) == 0) {
            summit = item;
        }
    }
    return summit->lower + (uint32_t)berth_job_draw(job, summit->upper - summit->lower);
}

/* From 0 to `most`, spread over `scales` powers of two. */
static uint64_t draw_at_some_scale(berth_job *job, uint64_t most, uint64_t scales)
{
    return berth_job_draw(job, 1 + (most >> berth_job_draw(job, scales)));
}

static berth_status descend(descent *d)
{
    berth_job *job = d->l.job;
    const berth_model *model = job->model;
    if (berth_model_is_plain(model) && berth_job_draw(job, TURNS_ONCE_IN) == 0) {
        turn_over(d);
    }
    sort_by_offset(d);
    uint32_t centre = find_summit(d);
    uint32_t reach = (uint32_t)draw_at_some_scale(job, model->sections, 10);
    if (!loosen(d, centre, reach, 4 + (uint32_t)draw_at_some_scale(job, MOST_IN_WINDOW, 4))) {
        return BERTH_OK;
    }
    /* Now and then any other plan of the same height will do, since it opens new ways down. */
    uint64_t target = d->arena;
    if (berth_job_draw(job, WANDERS_ONCE_IN) != 0) {
        target -= 1 + draw_at_some_scale(job, d->arena - job->goal - 1, 8);
    }
    BERTH_TRY(repack(&d->l, target, (uint64_t)LEAST_REPACK_WORK << berth_job_draw(job, 4)));
    if (d->l.packing.outcome == BERTH_PACKING_FOUND) {
        berth_job_offer(job, d->l.offsets);
        d->arena = job->arena;
    }
    return BERTH_OK;
}

berth_status berth_exact_improve(berth_job *job)
{
    const berth_model *model = job->model;
    descent d = {.arena = job->best_arena};
    BERTH_TRY(open_loose(&d.l, job));
    BERTH_TAKE(&job->scratch, d.order, model->count);
    BERTH_TAKE(&job->scratch, d.spare, model->count);
    BERTH_TAKEN(&job->scratch);
    memcpy(d.l.offsets, job->best, model->count * sizeof(uint64_t));
    while (berth_job_goes_on(job)) {
        BERTH_TRY(descend(&d));
    }
    return BERTH_OK;
}
