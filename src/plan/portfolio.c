/* Which solver each job runs. The caller chooses none: this depends only on the job's number, the
 * problem, and the best plan that the job starts with. */
#include "plan/job.h"

#define LEAST_JOB_WORK 20000000
#define JOB_WORK_AN_ITEM 4000
#define LEAST_REPACK_JOB_WORK 80000000
/* Beyond this, first fit takes too long and too much memory to be worth it on plain rectangles. */
#define MOST_ITEMS_TO_FIT 200000

typedef enum solver { SKYLINE, FIT, FIT_AGAIN, REPACK, AIM_AT_GOAL, AIM_LOWER, PAIRS } solver;

/* The first jobs are single greedy passes. */
static const struct {
    solver solver;
    berth_order order;
} openings[] = {
    {SKYLINE, BERTH_BY_AREA},
    {FIT, BERTH_BY_SIZE},
    {FIT, BERTH_BY_NEARNESS_TO_PEAK},
    {SKYLINE, BERTH_BY_NEARNESS_TO_PEAK},
    {SKYLINE, BERTH_BY_DURATION},
    {SKYLINE, BERTH_BY_END},
    {SKYLINE, BERTH_BY_START},
    {SKYLINE, BERTH_BY_SIZE},
    {FIT, BERTH_BY_AREA},
    {FIT, BERTH_BY_SPAN},
};

/* The rest go round one of these. */
#define CYCLE 8
static const solver for_small[CYCLE] = {AIM_AT_GOAL, AIM_AT_GOAL, REPACK, AIM_AT_GOAL,
                                        SKYLINE,     AIM_LOWER,   REPACK, REPACK};
static const solver for_large[CYCLE] = {SKYLINE, REPACK, SKYLINE, FIT_AGAIN,
                                        SKYLINE, REPACK, SKYLINE, FIT_AGAIN};
static const solver for_shapes[CYCLE] = {AIM_AT_GOAL, FIT_AGAIN, REPACK,    FIT_AGAIN,
                                         AIM_AT_GOAL, FIT,       FIT_AGAIN, SKYLINE};

/* The skyline cannot use the room under a pin, in a gap, or between streams.
 */
static bool has_shapes(const berth_model *model)
{
    return model->has_pins || model->has_gaps;
}

static solver choose(const berth_model *model, uint64_t number)
{
    bool is_small = berth_exact_suits(model);
    if (!berth_model_is_plain(model) && berth_pairs_suits(model)) {
        if (number % 2 == 0) {
            return PAIRS;
        }
        number /= 2;
    }
    solver chosen = (has_shapes(model) ? for_shapes
                     : is_small        ? for_small
                                       : for_large)[number % CYCLE];
    bool is_futile = (chosen == AIM_AT_GOAL && !is_small) ||
                     (model->crosswise != 0 && (chosen == AIM_AT_GOAL || chosen == SKYLINE));
    return is_futile ? FIT : chosen;
}

static bool can_fit(const berth_model *model)
{
    return model->count <= MOST_ITEMS_TO_FIT || has_shapes(model);
}

static berth_status run_greedy(berth_job *job, solver chosen, berth_order order)
{
    return chosen == SKYLINE || !can_fit(job->model) ? berth_skyline_run(job, order)
                                                     : berth_fit_run(job, order);
}

static berth_status run_by_chance(berth_job *job, solver chosen)
{
    berth_status status = BERTH_OK;
    do {
        status = berth_scratch_free(&job->scratch, run_greedy(job, chosen, BERTH_BY_CHANCE));
    } while (status == BERTH_OK && berth_job_goes_on(job));
    return status;
}

berth_status berth_portfolio_run(berth_job *job, uint64_t number)
{
    const berth_model *model = job->model;
    if (number < BERTH_COUNT(openings)) {
        /* The first job to end may give the only plan, and the skyline is poor at shapes. */
        bool must_fit = has_shapes(model) && model->count <= MOST_ITEMS_TO_FIT &&
                        (number == 0 || model->crosswise != 0);
        if (must_fit) {
            return berth_fit_run(job, number == 0 ? BERTH_BY_SIZE_CLASS : openings[number].order);
        }
        return run_greedy(job, openings[number].solver, openings[number].order);
    }
    number -= BERTH_COUNT(openings);
    job->work_limit = berth_max(LEAST_JOB_WORK, JOB_WORK_AN_ITEM * (uint64_t)model->count);
    /* An exact search gets twice the work in every second round, four times in every fourth, and so
     * on, so that in the end one runs to completion. */
    uint64_t round = number / CYCLE + 1;
    uint64_t patient_limit = job->work_limit * (round & -round);

    solver chosen = choose(model, number);
    switch (chosen) {
    case PAIRS:
        job->work_limit = patient_limit;
        return berth_pairs_run(job);
    case AIM_AT_GOAL:
        job->work_limit = patient_limit;
        return berth_exact_run(job, job->goal);
    case AIM_LOWER:
        job->work_limit = patient_limit;
        return berth_exact_run(job, job->best_arena - 1 -
                                        berth_job_draw(job, (job->best_arena - job->goal + 1) / 2));
    case REPACK:
        job->work_limit = berth_max(job->work_limit, LEAST_REPACK_JOB_WORK);
        return berth_exact_improve(job);
    case FIT_AGAIN:
        if (can_fit(model)) {
            berth_order order = model->crosswise != 0 ? BERTH_BY_SIZE : BERTH_BY_NEARNESS_TO_PEAK;
            return berth_fit_improve(job, order, berth_job_draw(job, 4) != 0);
        }
        break;
    case SKYLINE:
    case FIT:
        break;
    }
    return run_by_chance(job, chosen);
}
