/* First fit, and a local search over the order that it takes items in. */
#include "plan/occupancy.h"

typedef struct fitter {
    berth_job *job;
    berth_occupancy occupancy;
    berth_keyed *order, *spare;
    uint64_t *offsets;
} fitter;

static berth_status open_fitter(fitter *f, berth_order by)
{
    BERTH_TRY(berth_occupancy_open(&f->occupancy, f->job));
    BERTH_TRY(berth_orders_make(f->job, by, &f->order));
    BERTH_TAKE(&f->job->scratch, f->offsets, f->job->model->count);
    BERTH_TAKE(&f->job->scratch, f->spare, f->job->model->count);
    BERTH_TAKEN(&f->job->scratch);
    return BERTH_OK;
}

static berth_status place_all(fitter *f)
{
    const berth_model *model = f->job->model;
    berth_occupancy_clear(&f->occupancy);
    for (uint32_t i = 0; model->has_pins && i < model->count; i++) {
        if (model->items[i].pin != BERTH_UNPINNED) {
            f->offsets[i] = model->items[i].pin;
            BERTH_TRY(berth_occupancy_add(&f->occupancy, &model->items[i], f->offsets[i]));
        }
    }
    for (uint32_t rank = 0; rank < model->count; rank++) {
        uint32_t i = f->order[rank].index;
        if (berth_job_is_aborted(f->job)) {
            return BERTH_OK;
        }
        if (model->items[i].pin == BERTH_UNPINNED) {
            BERTH_TRY(berth_occupancy_lowest_fit(&f->occupancy, &model->items[i], &f->offsets[i]));
            BERTH_TRY(berth_occupancy_add(&f->occupancy, &model->items[i], f->offsets[i]));
        }
    }
    berth_job_offer(f->job, f->offsets);
    return BERTH_OK;
}

/* First fit in the order of a plan's offsets puts no item higher than it was. */
static void order_by_offset(fitter *f, const uint64_t *offsets)
{
    for (uint32_t rank = 0; rank < f->job->model->count; rank++) {
        f->order[rank].key = offsets[f->order[rank].index];
    }
    berth_sort(f->order, f->spare, f->job->model->count);
}

/* Each item that ends above `ceiling` jumps forward by a random share of the way. */
static void promote(fitter *f, uint64_t ceiling, uint64_t reach)
{
    const berth_model *model = f->job->model;
    for (uint32_t rank = 0; rank < model->count; rank++) {
        uint32_t i = f->order[rank].index;
        bool too_high = f->offsets[i] + model->items[i].size > ceiling;
        f->order[rank].key =
            2 * (uint64_t)rank + 1 - (too_high ? berth_job_draw(f->job, 2 * rank / reach + 2) : 0);
    }
    berth_sort(f->order, f->spare, model->count);
    f->job->work += 20 * (uint64_t)model->count;
}

static berth_status improve(fitter *f, berth_order by, bool from_best)
{
    berth_job *job = f->job;
    BERTH_TRY(open_fitter(f, by));
    if (from_best) {
        order_by_offset(f, job->best);
    }
    uint64_t reach = UINT64_C(1) << berth_job_draw(job, 3);
    do {
        BERTH_TRY(place_all(f));
        uint64_t arena = berth_model_arena(job->model, f->offsets);
        promote(f, arena - 1 - berth_job_draw(job, berth_excess(arena, job->goal + 1) + 1), reach);
    } while (berth_job_goes_on(job));
    return BERTH_OK;
}

berth_status berth_fit_improve(berth_job *job, berth_order by, bool from_best)
{
    fitter f = {.job = job};
    berth_status status = improve(&f, by, from_best);
    berth_occupancy_close(&f.occupancy);
    return status;
}

berth_status berth_fit_run(berth_job *job, berth_order by)
{
    fitter f = {.job = job};
    berth_status status = open_fitter(&f, by);
    if (status == BERTH_OK) {
        status = place_all(&f);
    }
    berth_occupancy_close(&f.occupancy);
    return status;
}
