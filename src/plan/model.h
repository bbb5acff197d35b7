/* A problem as the solvers see it.
 *
 * Time is cut into sections: one for each largest set of tensors that are live together. Sizes and
 * offsets count units, the largest number of bytes that divides them all. Items are in a canonical
 * order and time in a canonical direction, so that neither affects the plan. */
#ifndef BERTH_PLAN_MODEL_H
#define BERTH_PLAN_MODEL_H
#include "base/scratch.h"
#include "base/sort.h"
#include "plan/problem.h"

#define BERTH_UNPINNED UINT64_MAX
#define BERTH_NONE UINT32_MAX

/* An item takes its units [begin, end) in the sections [lower, upper). */
typedef struct berth_piece {
    uint32_t lower, upper;
    uint64_t begin, end;
} berth_piece;

/* A tensor that takes some bytes at some time, or several that move together. Two items whose spans
 * are apart never conflict. */
typedef struct berth_item {
    uint32_t lower, upper; /* its span */
    uint64_t size, alignment, pin;
    uint64_t duration; /* in the problem's time */
    uint32_t first_piece, piece_count;
    uint32_t tensor;
} berth_item;

/* A graph's tensor lies at `offset` from the item of `leader`, or nowhere if that is BERTH_NONE. */
typedef struct berth_anchor {
    uint32_t leader;
    uint64_t offset;
} berth_anchor;

typedef struct berth_model {
    berth_scratch scratch;
    uint32_t count, sections;
    berth_item *items;
    berth_piece *pieces;
    uint64_t *loads; /* the units that are live in each section */
    uint64_t unit;
    uint64_t grain;       /* every piece that is not pinned begins at a multiple of this */
    uint64_t bound;       /* no plan is smaller */
    uint64_t loose_bytes; /* the arena that tensors which are no items need */
    uint64_t peak_bytes;
    int64_t peak_time;
    bool has_pins, has_alignments;
    bool has_gaps; /* some item is less than the full rectangle over its span */
    /* 0, or the sections are two halves of this size, and a piece conflicts only with those at the
     * same place in the other half. That states any partial order. In the second half, a piece is
     * one section long. */
    uint32_t crosswise;
    berth_anchor *anchors; /* by tensor, for a graph */

    /* While it is being built. */
    berth_scratch draft;
    uint32_t piece_count, pieces_in_items;
    berth_keyed *starts, *ends, *spare;
} berth_model;

/* `model` is zeroed. Free it even after a failure. */
berth_status berth_model_build(berth_model *model, const berth_problem *problem);

void berth_model_free(berth_model *model);

/* The steps of building, in bytes. An item's pieces come before it: as stretches of the problem's
 * time, or if the model is crosswise, as sections, in which case the item has its span too. */
berth_status berth_model_begin(berth_model *model, size_t most_items, size_t most_pieces,
                               uint32_t crosswise);
void berth_model_add_stretch(berth_model *model, berth_gap stretch);
void berth_model_add_piece(berth_model *model, berth_piece piece);
void berth_model_add_item(berth_model *model, berth_item item);
berth_status berth_model_finish(berth_model *model);

/* Whether the items are rectangles that may lie anywhere. */
static inline bool berth_model_is_plain(const berth_model *model)
{
    return !model->has_pins && !model->has_gaps && !model->has_alignments;
}

/* The sections in which other pieces conflict with this one. */
static inline berth_piece berth_model_facing(const berth_model *model, berth_piece piece)
{
    uint32_t shift = piece.lower < model->crosswise ? model->crosswise : -model->crosswise;
    return (berth_piece){piece.lower + shift, piece.upper + shift, piece.begin, piece.end};
}

static inline uint64_t berth_align(uint64_t offset, uint64_t alignment)
{
    return alignment == 1 ? offset : (offset + alignment - 1) / alignment * alignment;
}

static inline uint64_t berth_model_arena(const berth_model *model, const uint64_t *offsets)
{
    uint64_t arena = 0;
    for (uint32_t i = 0; i < model->count; i++) {
        arena = berth_max(arena, offsets[i] + model->items[i].size);
    }
    return arena;
}

#endif
