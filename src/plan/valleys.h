/* The exact search for rectangles.
 *
 * Any plan can be pushed down until each box rests on the floor or on another. So the search builds
 * upward. A valley is a level stretch of the floor with higher ground on both sides. It picks the
 * section of a valley that has the fewest options, weighted by how often it has failed there, and
 * branches on which box rests on it, or none. A valley in which nothing may rest is filled in.
 *
 * A failure names the sections that caused it, and the search jumps back over every choice that
 * lies elsewhere. It restarts with new preferences after a growing number of failures. */
#ifndef BERTH_PLAN_VALLEYS_H
#define BERTH_PLAN_VALLEYS_H
#include "plan/job.h"

typedef struct berth_box {
    uint32_t lower, upper;
    uint64_t size, alignment, pin;
    uint64_t offset; /* the result */
} berth_box;

typedef struct berth_packing {
    berth_box *boxes; /* those with the same span are next to each other */
    uint32_t count, sections;
    const uint64_t *floors; /* by section */
    uint64_t capacity;
    uint64_t work_limit; /* of the job */
    /* "Impossible" is a proof only if every alignment is 1, and nothing is pinned. */
    enum { BERTH_PACKING_UNKNOWN, BERTH_PACKING_FOUND, BERTH_PACKING_IMPOSSIBLE } outcome;
} berth_packing;

berth_status berth_valleys_search(berth_job *job, berth_packing *packing);

#endif
