#include "plan/occupancy.h"

#include <string.h>

#define MOST_NODES 128 /* of one kind for one piece: two on each level */

/* The stretches of one list that a piece has yet to clear. */
typedef struct berth_cursor {
    const berth_stretch *next, *end;
    uint64_t begin_shift, end_shift; /* the piece's units within its item */
} cursor;

/* The nodes that tile a piece's time, and their ancestors. */
typedef struct tiling {
    size_t tiles[MOST_NODES], ancestors[MOST_NODES];
    size_t tile_count, ancestor_count;
} tiling;

static void tile(const berth_occupancy *occupancy, const berth_piece *piece, tiling *t)
{
    size_t low = occupancy->leaves + piece->lower;
    size_t high = occupancy->leaves + piece->upper;
    t->tile_count = 0;
    t->ancestor_count = 0;
    for (unsigned level = 1; level < occupancy->levels; level++) {
        bool low_is_cut = (low >> level) << level != low;
        if (low_is_cut) {
            t->ancestors[t->ancestor_count++] = low >> level;
        }
        if ((high >> level) << level != high && !(low_is_cut && high >> level == low >> level)) {
            t->ancestors[t->ancestor_count++] = high >> level;
        }
    }
    for (; low < high; low /= 2, high /= 2) {
        if (low % 2 == 1) {
            t->tiles[t->tile_count++] = low++;
        }
        if (high % 2 == 1) {
            t->tiles[t->tile_count++] = --high;
        }
    }
}

berth_status berth_occupancy_open(berth_occupancy *occupancy, berth_job *job)
{
    size_t leaves = 1;
    while (leaves < job->model->sections) {
        leaves *= 2;
    }
    const berth_model *model = job->model;
    for (const berth_piece *piece = model->pieces; piece < model->pieces + model->piece_count;
         piece++) {
        while ((piece->upper - piece->lower) >> occupancy->levels != 0) {
            occupancy->levels++;
        }
    }
    occupancy->job = job;
    BERTH_TAKE(&job->scratch, occupancy->filed, 2 * leaves);
    BERTH_TAKE(&job->scratch, occupancy->within, 2 * leaves);
    BERTH_TAKEN(&job->scratch);
    occupancy->leaves = leaves;
    return BERTH_OK;
}

void berth_occupancy_close(berth_occupancy *occupancy)
{
    berth_heap *heap = &occupancy->job->scratch.heap;
    for (size_t at = 0; at < 2 * occupancy->leaves; at++) {
        BERTH_ARRAY_FREE(heap, &occupancy->filed[at]);
        BERTH_ARRAY_FREE(heap, &occupancy->within[at]);
    }
    BERTH_ARRAY_FREE(heap, &occupancy->cursors);
}

void berth_occupancy_clear(berth_occupancy *occupancy)
{
    for (size_t at = 0; at < 2 * occupancy->leaves; at++) {
        occupancy->filed[at].count = 0;
        occupancy->within[at].count = 0;
    }
    occupancy->job->work += 2 * occupancy->leaves;
}

/* The first stretch that ends after `offset`. The next one is the likeliest, so this gallops. */
static const berth_stretch *first_ending_after(const berth_stretch *from, const berth_stretch *end,
                                               uint64_t offset)
{
    size_t step = 1;
    while (step <= (size_t)(end - from) && from[step - 1].end <= offset) {
        from += step;
        step *= 2;
    }
    while ((step /= 2) > 0) {
        from += step <= (size_t)(end - from) && from[step - 1].end <= offset ? step : 0;
    }
    return from;
}

static berth_status insert(berth_occupancy *occupancy, berth_stretches *list, berth_stretch added)
{
    if (list->count == list->room) {
        size_t room = list->room;
        BERTH_TRY(berth_heap_grow(&occupancy->job->scratch.heap, &list->items, &room, room + 1,
                                  sizeof(added)));
        list->room = (uint32_t)room;
    }
    berth_stretch *end = list->items + list->count;
    berth_stretch *first = list->items;
    if (added.begin > 0) {
        first += first_ending_after(first, end, added.begin - 1) - first;
    }
    berth_stretch *after = first;
    for (; after < end && after->begin <= added.end; after++) {
        added =
            (berth_stretch){berth_min(added.begin, after->begin), berth_max(added.end, after->end)};
    }
    if (after != first + 1) {
        memmove(first + 1, after, (size_t)(end - after) * sizeof(added));
        list->count = (uint32_t)(list->count + 1 - (after - first));
    }
    *first = added;
    occupancy->job->work += 14 + (uint64_t)(end - after) / 8;
    return BERTH_OK;
}

berth_status berth_occupancy_add(berth_occupancy *occupancy, const berth_item *item,
                                 uint64_t offset)
{
    const berth_piece *pieces = occupancy->job->model->pieces + item->first_piece;
    for (const berth_piece *piece = pieces; piece < pieces + item->piece_count; piece++) {
        /* Nothing can begin in the padding, and with it stretches join. */
        uint64_t grain = berth_max(occupancy->job->model->grain, 1);
        berth_stretch taken = {offset + piece->begin, berth_align(offset + piece->end, grain)};
        tiling t;
        tile(occupancy, piece, &t);
        /* The first half of a crosswise model is only ever asked about single sections. */
        bool asked_widely = piece->lower >= occupancy->job->model->crosswise;
        for (size_t i = 0; i < t.tile_count; i++) {
            bool is_leaf = t.tiles[i] >= occupancy->leaves; /* and so nobody's ancestor */
            if (!is_leaf) {
                BERTH_TRY(insert(occupancy, &occupancy->filed[t.tiles[i]], taken));
            }
            if (is_leaf || asked_widely) {
                BERTH_TRY(insert(occupancy, &occupancy->within[t.tiles[i]], taken));
            }
        }
        for (size_t i = 0; asked_widely && i < t.ancestor_count; i++) {
            BERTH_TRY(insert(occupancy, &occupancy->within[t.ancestors[i]], taken));
        }
    }
    return BERTH_OK;
}

static void watch(berth_occupancy *occupancy, const berth_stretches *list, const berth_piece *piece)
{
    if (list->count != 0) {
        occupancy->cursors.items[occupancy->cursors.count++] =
            (cursor){list->items, list->items + list->count, piece->begin, piece->end};
    }
}

berth_status berth_occupancy_lowest_fit(berth_occupancy *occupancy, const berth_item *item,
                                        uint64_t *offset)
{
    berth_job *job = occupancy->job;
    const berth_piece *pieces = job->model->pieces + item->first_piece;
    occupancy->cursors.count = 0;
    for (const berth_piece *piece = pieces; piece < pieces + item->piece_count; piece++) {
        BERTH_TRY(BERTH_ARRAY_RESERVE(&job->scratch.heap, &occupancy->cursors,
                                      occupancy->cursors.count + 2 * MOST_NODES));
        tiling t;
        berth_piece facing = berth_model_facing(job->model, *piece);
        tile(occupancy, &facing, &t);
        for (size_t i = t.tile_count; i-- > 0;) {
            watch(occupancy, &occupancy->within[t.tiles[i]], piece);
        }
        for (size_t i = 0; i < t.ancestor_count; i++) {
            watch(occupancy, &occupancy->filed[t.ancestors[i]], piece);
        }
    }
    /* Each list in turn lifts the item over what is in its way, until a whole round lifts nothing.
     */
    cursor *cursors = occupancy->cursors.items;
    size_t count = occupancy->cursors.count;
    uint64_t at = 0;
    for (bool lifted = true; lifted; job->work += 5 * count + 20) {
        lifted = false;
        for (size_t i = 0; i < count; i++) {
            cursor *c = &cursors[i];
            while (c->next != c->end && c->next->begin < at + c->end_shift) {
                if (c->next->end > at + c->begin_shift) {
                    at = berth_align(c->next++->end - c->begin_shift, item->alignment);
                    lifted = true;
                    job->work += 2;
                } else {
                    c->next = first_ending_after(c->next, c->end, at + c->begin_shift);
                }
            }
            if (c->next == c->end) {
                cursors[i--] = cursors[--count];
            }
        }
    }
    *offset = at;
    return BERTH_OK;
}
