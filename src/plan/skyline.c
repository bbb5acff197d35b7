/* The skyline pass. It treats an item as a full rectangle, and builds on top of the pins. */
#include "plan/job.h"

#define LEAF_POINTS 8
#define NONE UINT32_MAX

/* An item is the point (lower, upper), and those that fit a gap are a corner of that plane. They
 * are kept in a k-d tree in which each node knows the best rank that is still unplaced below it. */
typedef struct point {
    uint32_t lower, upper, rank;
} point;

typedef struct node {
    uint32_t most_lower, least_upper, best_rank;
} node;

/* A level stretch of the skyline, filed under its first section. */
typedef struct ledge {
    uint64_t height;
    uint32_t end; /* 0 if no ledge starts here */
    uint32_t before;
} ledge;

typedef struct skyline {
    berth_job *job;
    point *points;
    node *nodes;
    uint32_t count, leaves;
    ledge *ledges;
    uint64_t *offsets;
    BERTH_ARRAY(berth_keyed) lowest; /* a heap of ledges by height, some of them outdated */
} skyline;

static uint32_t coordinate(const point *p, bool by_upper)
{
    return by_upper ? p->upper : p->lower;
}

/* Reorders the points so that those before `middle` are no larger than the rest. */
static void partition(point *points, int64_t low, int64_t middle, int64_t high, bool by_upper)
{
    while (low < high) {
        uint64_t pick = berth_hash((uint64_t)(low + high)) >> 32;
        uint32_t pivot = coordinate(&points[low + (int64_t)pick % (high - low + 1)], by_upper);
        int64_t i = low;
        int64_t k = high;
        while (i <= k) {
            while (coordinate(&points[i], by_upper) < pivot) {
                i++;
            }
            while (coordinate(&points[k], by_upper) > pivot) {
                k--;
            }
            if (i <= k) {
                point swapped = points[i];
                points[i++] = points[k];
                points[k--] = swapped;
            }
        }
        low = middle > k ? i : low;
        high = middle < i ? k : high;
    }
}

static node summarise_leaf(const skyline *s, uint32_t leaf)
{
    node summary = {0, NONE, NONE};
    for (uint32_t i = leaf * LEAF_POINTS; i < (leaf + 1) * LEAF_POINTS && i < s->count; i++) {
        const point *p = &s->points[i];
        if (p->rank != NONE) {
            summary.most_lower = (uint32_t)berth_max(summary.most_lower, p->lower);
            summary.least_upper = (uint32_t)berth_min(summary.least_upper, p->upper);
            summary.best_rank = (uint32_t)berth_min(summary.best_rank, p->rank);
        }
    }
    return summary;
}

static void summarise_children(skyline *s, size_t at)
{
    const node *pair = &s->nodes[2 * at];
    s->nodes[at] = (node){(uint32_t)berth_max(pair[0].most_lower, pair[1].most_lower),
                          (uint32_t)berth_min(pair[0].least_upper, pair[1].least_upper),
                          (uint32_t)berth_min(pair[0].best_rank, pair[1].best_rank)};
}

static void build_tree(skyline *s)
{
    bool by_upper = false;
    for (int64_t width = (int64_t)s->leaves * LEAF_POINTS; width > LEAF_POINTS; width /= 2) {
        for (int64_t low = 0; low + width / 2 < s->count; low += width) {
            int64_t end = low + width < s->count ? low + width : s->count;
            partition(s->points, low, low + width / 2, end - 1, by_upper);
        }
        by_upper = !by_upper;
        s->job->work += 10 * (uint64_t)s->count;
    }
    for (uint32_t leaf = 0; leaf < s->leaves; leaf++) {
        s->nodes[s->leaves + leaf] = summarise_leaf(s, leaf);
    }
    for (size_t at = s->leaves - 1; at > 0; at--) {
        summarise_children(s, at);
    }
}

/* Removes the best point inside [lower, upper), and returns its rank, or NONE. */
static uint32_t take_best(skyline *s, uint32_t lower, uint32_t upper)
{
    uint32_t best = NONE;
    uint32_t where = 0;
    uint32_t pending[64] = {1};
    for (size_t depth = 1; depth > 0; s->job->work += 6) {
        uint32_t at = pending[--depth];
        const node *n = &s->nodes[at];
        if (n->best_rank >= best || n->most_lower < lower || n->least_upper > upper) {
            continue;
        }
        if (at < s->leaves) {
            bool second_is_better = s->nodes[2 * at + 1].best_rank < s->nodes[2 * at].best_rank;
            pending[depth++] = 2 * at + !second_is_better;
            pending[depth++] = 2 * at + second_is_better;
            continue;
        }
        uint32_t first = (at - s->leaves) * LEAF_POINTS;
        for (uint32_t i = first; i < first + LEAF_POINTS && i < s->count; i++) {
            const point *p = &s->points[i];
            if (p->rank < best && p->lower >= lower && p->upper <= upper) {
                best = p->rank;
                where = i;
            }
        }
    }
    if (best != NONE) {
        s->points[where].rank = NONE;
        size_t at = s->leaves + where / LEAF_POINTS;
        s->nodes[at] = summarise_leaf(s, where / LEAF_POINTS);
        while ((at /= 2) > 0) {
            summarise_children(s, at);
        }
    }
    return best;
}

static bool is_lower(const berth_keyed *a, const berth_keyed *b)
{
    return a->key < b->key || (a->key == b->key && a->index < b->index);
}

/* The heap has room. */
static void set_ledge(skyline *s, uint32_t start, uint32_t end, uint64_t height)
{
    s->ledges[start].height = height;
    s->ledges[start].end = end;
    s->ledges[end].before = start;
    berth_keyed entry = {height, start};
    size_t at = s->lowest.count++;
    for (; at > 0 && is_lower(&entry, &s->lowest.items[(at - 1) / 2]); at = (at - 1) / 2) {
        s->lowest.items[at] = s->lowest.items[(at - 1) / 2];
    }
    s->lowest.items[at] = entry;
}

static berth_keyed pop_lowest(skyline *s)
{
    berth_keyed *heap = s->lowest.items;
    berth_keyed top = heap[0];
    berth_keyed last = heap[--s->lowest.count];
    size_t at = 0;
    for (size_t child = 1; child < s->lowest.count; at = child, child = 2 * at + 1) {
        child += child + 1 < s->lowest.count && is_lower(&heap[child + 1], &heap[child]);
        if (!is_lower(&heap[child], &last)) {
            break;
        }
        heap[at] = heap[child];
    }
    heap[at] = last;
    return top;
}

/* Each section starts at the top of the highest pin in it. */
static berth_status start_on_pins(skyline *s)
{
    const berth_model *model = s->job->model;
    uint64_t *tops = NULL; /* a tree over the sections */
    BERTH_TAKE(&s->job->scratch, tops, model->has_pins ? 2 * (size_t)model->sections : 0);
    BERTH_TAKEN(&s->job->scratch);
    BERTH_TRY(BERTH_ARRAY_RESERVE(&s->job->scratch.heap, &s->lowest,
                                  model->has_pins ? model->sections : 1));
    if (!model->has_pins) {
        set_ledge(s, 0, model->sections, 0);
        return BERTH_OK;
    }
    for (const berth_item *item = model->items; item < model->items + model->count; item++) {
        size_t low = item->lower + model->sections;
        size_t high = item->upper + model->sections;
        for (; item->pin != BERTH_UNPINNED && low < high; low = (low + 1) / 2, high /= 2) {
            tops[low] = berth_max(tops[low], low % 2 * (item->pin + item->size));
            tops[high - 1] = berth_max(tops[high - 1], high % 2 * (item->pin + item->size));
        }
    }
    for (size_t at = 2; at < 2 * (size_t)model->sections; at++) {
        tops[at] = berth_max(tops[at], tops[at / 2]);
    }
    for (uint32_t section = 0; section < model->sections; section++) {
        set_ledge(s, section, section + 1, tops[model->sections + section]);
    }
    return BERTH_OK;
}

/* Joins the ledge with its neighbours of the same height, and returns where it then starts. */
static uint32_t widen(skyline *s, uint32_t start)
{
    ledge *ledges = s->ledges;
    while (start > 0 && ledges[ledges[start].before].height == ledges[start].height) {
        start = ledges[start].before;
    }
    for (uint32_t next = ledges[start].end;
         next < s->job->model->sections && ledges[next].height == ledges[start].height;
         next = ledges[start].end) {
        ledges[start].end = ledges[next].end;
        ledges[ledges[next].end].before = start;
        ledges[next].end = 0;
    }
    return start;
}

static berth_status build(skyline *s, const berth_keyed *order)
{
    berth_job *job = s->job;
    const berth_model *model = job->model;
    BERTH_TRY(start_on_pins(s));
    for (uint32_t left = s->count; left > 0; job->work += 60) {
        if (berth_job_is_aborted(job)) {
            return BERTH_OK;
        }
        BERTH_TRY(BERTH_ARRAY_RESERVE(&job->scratch.heap, &s->lowest, s->lowest.count + 3));
        berth_keyed lowest = pop_lowest(s);
        uint64_t height = lowest.key;
        if (s->ledges[lowest.index].end == 0 || s->ledges[lowest.index].height != height) {
            continue;
        }
        uint32_t start = widen(s, lowest.index);
        uint32_t end = s->ledges[start].end;
        uint32_t rank = take_best(s, start, end);
        if (rank == NONE) {
            set_ledge(s, start, end,
                      berth_min(start > 0 ? s->ledges[s->ledges[start].before].height : UINT64_MAX,
                                end < model->sections ? s->ledges[end].height : UINT64_MAX));
            continue;
        }
        const berth_item *item = &model->items[order[rank].index];
        uint64_t offset = s->offsets[order[rank].index] = berth_align(height, item->alignment);
        if (start < item->lower) {
            set_ledge(s, start, item->lower, height);
        }
        if (item->upper < end) {
            set_ledge(s, item->upper, end, height);
        }
        set_ledge(s, item->lower, item->upper, offset + item->size);
        left--;
    }
    berth_job_offer(job, s->offsets);
    return BERTH_OK;
}

berth_status berth_skyline_run(berth_job *job, berth_order by)
{
    const berth_model *model = job->model;
    berth_keyed *order = NULL;
    BERTH_TRY(berth_orders_make(job, by, &order));
    skyline s = {.job = job, .leaves = 1};
    while (s.leaves * LEAF_POINTS < model->count) {
        s.leaves *= 2;
    }
    BERTH_TAKE(&job->scratch, s.offsets, model->count);
    BERTH_TAKE(&job->scratch, s.points, model->count);
    BERTH_TAKE(&job->scratch, s.nodes, 2 * (size_t)s.leaves);
    BERTH_TAKE(&job->scratch, s.ledges, model->sections + 1);
    BERTH_TAKEN(&job->scratch);
    for (uint32_t rank = 0; rank < model->count; rank++) {
        const berth_item *item = &model->items[order[rank].index];
        if (item->pin == BERTH_UNPINNED) {
            s.points[s.count++] = (point){item->lower, item->upper, rank};
        } else {
            s.offsets[order[rank].index] = item->pin;
        }
    }
    build_tree(&s);
    berth_status status = build(&s, order);
    BERTH_ARRAY_FREE(&job->scratch.heap, &s.lowest);
    return status;
}
