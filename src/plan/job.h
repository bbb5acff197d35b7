/* One attempt by one solver. A job depends only on what it starts with, so that a search made of
 * jobs repeats exactly. All sizes are in the model's units. */
#ifndef BERTH_PLAN_JOB_H
#define BERTH_PLAN_JOB_H

#include "plan/model.h"

typedef struct berth_job {
    const berth_model *model;
    const uint64_t *best; /* the offsets of the best plan so far */
    uint64_t best_arena;
    uint64_t goal; /* an arena this small ends the search */
    uint64_t seed;
    uint64_t work_limit; /* a solver stops soon after this; a greedy pass always ends first */
    const atomic_bool *abort;

    uint64_t *offsets; /* of the job's own best plan, */
    uint64_t arena;    /* which it has only if this is not UINT64_MAX */
    uint64_t bound;    /* no plan is smaller, by the job's proof */
    uint64_t work;
    berth_scratch scratch;
} berth_job;

static inline bool berth_job_is_aborted(const berth_job *job)
{
    return atomic_load_explicit(job->abort, memory_order_relaxed);
}

static inline bool berth_job_goes_on(const berth_job *job)
{
    return job->work < job->work_limit && job->arena > job->goal && !berth_job_is_aborted(job);
}

static inline uint64_t berth_job_draw(berth_job *job, uint64_t below)
{
    uint64_t mixed = berth_hash(++job->seed);
    mixed = berth_hash(mixed ^ mixed >> 32);
    return (mixed ^ mixed >> 29) % below;
}

/* Keeps a valid plan, if it is at least as good as the job's last. */
static inline void berth_job_offer(berth_job *job, const uint64_t *offsets)
{
    uint64_t arena = berth_model_arena(job->model, offsets);
    for (uint32_t i = 0; arena <= job->arena && i < job->model->count; i++) {
        job->offsets[i] = offsets[i];
    }
    job->arena = berth_min(job->arena, arena);
}

/* portfolio.c */

berth_status berth_portfolio_run(berth_job *job, uint64_t number);

/* orders.c */

typedef enum berth_order {
    BERTH_BY_SPAN,
    BERTH_BY_SIZE,
    BERTH_BY_SIZE_CLASS, /* and in time within one, which keeps first fit in the cache */
    BERTH_BY_AREA,
    BERTH_BY_DURATION,
    BERTH_BY_NEARNESS_TO_PEAK,
    BERTH_BY_START,
    BERTH_BY_END,
    BERTH_BY_CHANCE /* a blend of size and span, with noise */
} berth_order;

/* The items' indexes, the first in the order first. */
berth_status berth_orders_make(berth_job *job, berth_order by, berth_keyed **order);

/* A logarithm in 256ths that is the same on every machine. */
static inline uint64_t berth_log2(uint64_t value)
{
    unsigned top = 63 ^ (unsigned)__builtin_clzll(value | 1);
    return (uint64_t)top << 8 | (uint8_t)(value << (63 - top) >> 55);
}

/* skyline.c: fills the lowest gap in the skyline, again and again, with the first item that fits.
 */
berth_status berth_skyline_run(berth_job *job, berth_order by);

/* fit.c: puts each item, in order, at the lowest offset that is free. */
berth_status berth_fit_run(berth_job *job, berth_order by);
/* Does so again and again, moving the items that end too high forward in the order. It starts from
 * the best plan if `from_best`, or else from `by`. */
berth_status berth_fit_improve(berth_job *job, berth_order by, bool from_best);

/* exact.c */

bool berth_exact_suits(const berth_model *model);
/* Searches all plans of at most `capacity`. */
berth_status berth_exact_run(berth_job *job, uint64_t capacity);
/* Keeps the best plan up to some height, and searches for a lower top to it. */
berth_status berth_exact_improve(berth_job *job);

/* pairs.c: a search that is complete with pins, gaps and alignments too, for few items. */

bool berth_pairs_suits(const berth_model *model);
berth_status berth_pairs_run(berth_job *job);

#endif
