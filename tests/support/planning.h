/* What the planner's tests share. */
#ifndef BERTH_TESTS_PLANNING_H
#define BERTH_TESTS_PLANNING_H
#include "support/rig.h"

#include <stdlib.h>

#define SEARCH(...) SIZED(berth_plan_options, __VA_ARGS__)
/* Enough for the greedy passes and a few jobs after them. No test depends on the clock. */
#define SOME_WORK 50000000
#define AMPLE_WORK UINT64_C(20000000000)

typedef struct solved {
    berth_plan *plan;
    berth_plan_info info;
    const uint64_t *offsets;
} solved;

static inline solved solve(const berth_problem *problem, const berth_plan_options *options)
{
    solved result = {.info.struct_size = sizeof(berth_plan_info)};
    assert_ok(berth_problem_solve(problem, options, &result.plan));
    assert_ok(berth_plan_get_info(result.plan, &result.info));
    result.offsets = berth_plan_offsets(result.plan);
    return result;
}

static inline uint64_t seeds_or(uint64_t usual)
{
    const char *text = getenv("BERTH_SEEDS");
    return text != NULL ? strtoull(text, NULL, 10) : usual;
}

#endif
