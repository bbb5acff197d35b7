/* Which units are taken when, for first-fit placement. No pair of items is ever listed. */
#ifndef BERTH_PLAN_OCCUPANCY_H
#define BERTH_PLAN_OCCUPANCY_H
#include "plan/job.h"

typedef struct berth_stretch {
    uint64_t begin, end;
} berth_stretch;

/* In order, with neighbours that touch joined. */
typedef struct berth_stretches {
    berth_stretch *items;
    uint32_t count, room;
} berth_stretches;

/* A binary tree over the sections. A piece is filed in the fewest nodes that tile its time. */
typedef struct berth_occupancy {
    berth_job *job;
    size_t leaves;
    unsigned levels;         /* from the leaves up: no piece is long enough to tile a higher node */
    berth_stretches *filed;  /* in this node */
    berth_stretches *within; /* in this node or below it */
    BERTH_ARRAY(struct berth_cursor) cursors;
} berth_occupancy;

/* `occupancy` is zeroed. Close follows even a failure. */
berth_status berth_occupancy_open(berth_occupancy *occupancy, berth_job *job);
void berth_occupancy_close(berth_occupancy *occupancy);
void berth_occupancy_clear(berth_occupancy *occupancy);

berth_status berth_occupancy_lowest_fit(berth_occupancy *occupancy, const berth_item *item,
                                        uint64_t *offset);
berth_status berth_occupancy_add(berth_occupancy *occupancy, const berth_item *item,
                                 uint64_t offset);

#endif
