/* A graph as it was stated. Its tensors' ids, sizes and alignments are its problem's entries. */
#ifndef BERTH_PLAN_GRAPH_H
#define BERTH_PLAN_GRAPH_H
#include "plan/model.h"

#include <berth/graph.h>

typedef struct berth_role {
    uint32_t producer, last_user; /* nodes */
    uint32_t base, list;
    uint64_t base_offset;
    uint32_t flags;
    bool is_workspace;
} berth_role;

/* A stretch of the graph's `indexes`. */
typedef struct berth_slice {
    uint32_t first, count;
} berth_slice;

typedef struct berth_node {
    uint32_t stream, position; /* on that stream */
    uint32_t previous;         /* there */
    uint32_t line;
    berth_slice inputs, products; /* tensors; the products are its outputs and workspaces */
} berth_node;

typedef struct berth_lane {
    uint64_t number; /* the caller's */
    uint32_t first, last, count;
} berth_lane;

typedef struct berth_edge {
    uint32_t before, after;
} berth_edge;

typedef struct berth_list {
    berth_slice members;
    uint64_t guard_bytes;
} berth_list;

typedef struct berth_graph {
    BERTH_ARRAY(berth_role) roles;
    berth_names node_ids;
    BERTH_ARRAY(berth_node) nodes;
    BERTH_ARRAY(berth_lane) streams;
    berth_map stream_indexes; /* by number, plus 1 */
    BERTH_ARRAY(berth_edge) events;
    BERTH_ARRAY(berth_slice) groups; /* of streams */
    BERTH_ARRAY(berth_list) lists;
    BERTH_ARRAY(uint32_t) indexes;
    uint32_t line; /* of the file that is being read, for what is added next */
} berth_graph;

/* Makes an empty problem a graph. */
berth_status berth_graph_begin(berth_problem *problem);
void berth_graph_free(berth_problem *problem);
berth_label berth_graph_node_label(const berth_graph *graph, uint32_t node);

/* Every edge that the graph states, in `scratch`: along streams, from producers, events, groups. */
berth_status berth_graph_list_edges(const berth_graph *graph, berth_scratch *scratch,
                                    berth_edge **edges, size_t *count);

/* Adds the totals by kind. */
void berth_graph_add_totals(const berth_problem *problem, berth_plan_info *info,
                            const uint64_t *offsets);

/* lower.c: berth_model_build() and berth_problem_get_peak() for graphs. With neither `model` nor
 * `peak`, it only checks that the graph is well formed. */
berth_status berth_graph_lower(const berth_problem *problem, berth_model *model, berth_peak *peak);

/* check.c */
berth_status berth_graph_check(const berth_problem *problem, const uint64_t *offsets,
                               uint64_t *arena_bytes);

#endif
