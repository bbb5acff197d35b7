/* The order of a graph's nodes. */
#include "base/sort.h"
#include "plan/graph/analysis.h"

#define MOST_CLOCK_ENTRIES (UINT64_C(1) << 30)

typedef struct sorter {
    berth_keyed *edges; /* by the node that they lead to, with their source as the index */
    uint32_t *next_edge, *edges_end, *path;
    enum { UNSEEN, ON_PATH, DONE } * marks;
} sorter;

static void set_clock(berth_analysis *a, const sorter *s, uint32_t node)
{
    uint32_t *clock = a->clocks + (size_t)node * a->streams;
    for (uint32_t e = node == 0 ? 0 : s->edges_end[node - 1]; e < s->edges_end[node]; e++) {
        const berth_node *source = &a->graph->nodes.items[s->edges[e].index];
        const uint32_t *earlier = berth_clock_of(a, s->edges[e].index);
        for (uint32_t t = 0; t < a->streams; t++) {
            clock[t] = earlier[t] > clock[t] ? earlier[t] : clock[t];
        }
        clock[source->stream] = (uint32_t)berth_max(clock[source->stream], source->position + 1);
    }
}

/* Depth first through what each node waits for, so a graph that is stated in order keeps it. */
static berth_status sort_nodes(berth_analysis *a, sorter *s)
{
    uint32_t done = 0;
    for (uint32_t start = 0; start < a->nodes; start++) {
        s->path[0] = start;
        for (uint32_t depth = s->marks[start] == UNSEEN; depth > 0;) {
            uint32_t node = s->path[depth - 1];
            s->marks[node] = ON_PATH;
            if (s->next_edge[node] == s->edges_end[node]) {
                set_clock(a, s, node);
                s->marks[node] = DONE;
                a->rank[node] = done;
                a->order[done++] = node;
                depth--;
                continue;
            }
            uint32_t source = s->edges[s->next_edge[node]++].index;
            if (s->marks[source] == ON_PATH) {
                return BERTH_FAIL(BERTH_ERR_ARGUMENT,
                                  "the graph has a cycle: node %s waits for %s, which waits for it",
                                  berth_graph_node_label(a->graph, node).text,
                                  berth_graph_node_label(a->graph, source).text);
            }
            if (s->marks[source] == UNSEEN) {
                s->path[depth++] = source;
            }
        }
    }
    return BERTH_OK;
}

static berth_status order_with(berth_analysis *a, berth_scratch *brief)
{
    berth_edge *edges = NULL;
    berth_keyed *spare = NULL;
    size_t count = 0;
    sorter s;
    BERTH_TRY(berth_graph_list_edges(a->graph, brief, &edges, &count));
    BERTH_TAKE(brief, s.edges, count);
    BERTH_TAKE(brief, spare, count);
    BERTH_TAKE(brief, s.next_edge, a->nodes);
    BERTH_TAKE(brief, s.edges_end, a->nodes);
    BERTH_TAKE(brief, s.path, a->nodes);
    BERTH_TAKE(brief, s.marks, a->nodes);
    BERTH_TAKEN(brief);
    for (size_t e = 0; e < count; e++) {
        s.edges[e] = (berth_keyed){edges[e].after, edges[e].before};
    }
    berth_sort(s.edges, spare, count);
    for (uint32_t node = 0, e = 0; node < a->nodes; node++) {
        s.next_edge[node] = e;
        while (e < count && s.edges[e].key == node) {
            e++;
        }
        s.edges_end[node] = e;
    }
    return sort_nodes(a, &s);
}

berth_status berth_analysis_order(berth_analysis *a)
{
    if (((uint64_t)a->nodes + a->tensors) * a->streams > MOST_CLOCK_ENTRIES) {
        return BERTH_FAIL(BERTH_ERR_ARGUMENT,
                          "the graph is too large: its nodes and tensors, times its %u streams, "
                          "exceed %" PRIu64,
                          a->streams, MOST_CLOCK_ENTRIES);
    }
    BERTH_TAKE(&a->scratch, a->order, a->nodes);
    BERTH_TAKE(&a->scratch, a->rank, a->nodes);
    BERTH_TAKE(&a->scratch, a->clocks, (size_t)a->nodes * a->streams);
    BERTH_TAKE(&a->scratch, a->stream_start, a->streams + 1);
    BERTH_TAKE(&a->scratch, a->by_stream, a->nodes);
    BERTH_TAKEN(&a->scratch);
    for (uint32_t t = 0; t < a->streams; t++) {
        a->stream_start[t + 1] = a->stream_start[t] + a->graph->streams.items[t].count;
    }
    for (uint32_t i = 0; i < a->nodes; i++) {
        const berth_node *node = &a->graph->nodes.items[i];
        a->by_stream[a->stream_start[node->stream] + node->position] = i;
    }
    berth_scratch brief = {0};
    return berth_scratch_free(&brief, order_with(a, &brief));
}
