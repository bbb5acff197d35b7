/* The orders in which greedy solvers take items. */
#include "plan/job.h"

typedef struct taste {
    berth_order by;
    uint32_t peak;                            /* a section with the largest load */
    uint64_t size_weight, span_weight, noise; /* by chance */
} taste;

/* Larger keys come first. */
static uint64_t key_of(berth_job *job, const taste *t, const berth_item *item, bool breaks_ties)
{
    uint64_t span = item->upper - item->lower;
    if (breaks_ties) {
        return t->by == BERTH_BY_SIZE || t->by == BERTH_BY_NEARNESS_TO_PEAK ? span : item->size;
    }
    switch (t->by) {
    case BERTH_BY_SPAN:
        return span;
    case BERTH_BY_SIZE:
        return item->size;
    case BERTH_BY_SIZE_CLASS:
        return berth_log2(item->size) / 16 << 32 | (UINT32_MAX - item->lower);
    case BERTH_BY_AREA:
        return berth_log2(item->size) + berth_log2(span);
    case BERTH_BY_DURATION:
        return item->duration;
    case BERTH_BY_NEARNESS_TO_PEAK:
        return item->lower <= t->peak && t->peak < item->upper ? BERTH_MAX_ARENA + span
                                                               : item->size;
    case BERTH_BY_START:
        return UINT32_MAX - item->lower;
    case BERTH_BY_END:
        return item->upper;
    case BERTH_BY_CHANCE:
        break;
    }
    return t->size_weight * berth_log2(item->size) + t->span_weight * berth_log2(span) +
           berth_job_draw(job, t->noise);
}

berth_status berth_orders_make(berth_job *job, berth_order by, berth_keyed **order)
{
    const berth_model *model = job->model;
    berth_keyed *spare = NULL;
    berth_scratch brief = {0};
    BERTH_TAKE(&job->scratch, *order, model->count);
    BERTH_TAKEN(&job->scratch);
    BERTH_TAKE(&brief, spare, model->count);
    BERTH_TAKEN(&brief);

    taste t = {.by = by};
    t.size_weight = berth_job_draw(job, 17);
    t.span_weight = 16 - t.size_weight;
    t.noise = UINT64_C(1) << berth_job_draw(job, 13);
    for (uint32_t section = 0; section < model->sections; section++) {
        t.peak = model->loads[section] > model->loads[t.peak] ? section : t.peak;
    }
    for (int pass = 0; pass < 2; pass++) {
        for (uint32_t i = 0; i < model->count; i++) {
            uint32_t index = pass == 0 ? i : (*order)[i].index;
            (*order)[i] = (berth_keyed){~key_of(job, &t, &model->items[index], pass == 0), index};
        }
        berth_sort(*order, spare, model->count);
    }
    job->work += 60 * (uint64_t)model->count;
    return berth_scratch_free(&brief, BERTH_OK);
}
