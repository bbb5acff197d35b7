/* A graph's lower bound: the bytes that are live at one moment of some legal run.
 *
 * A moment is given by the last node that each stream has started. Only the nodes that must have
 * ended by then have. The search takes the heaviest moment of one run, and then moves one stream at
 * a time to wherever it makes the moment heaviest. */
#include "plan/graph/analysis.h"

#include <string.h>

#define MOST_SWEEPS 24

typedef struct moment {
    const berth_analysis *a;
    uint32_t *started, *ended; /* by stream */
    uint32_t *pending;         /* by store: the streams on which a user has yet to end */
    bool *is_live;
    uint64_t bytes;
} moment;

static void set_live(moment *m, uint32_t store, bool live)
{
    if (m->is_live[store] != live && berth_is_placed(m->a, store)) {
        uint64_t bytes = (uint64_t)(m->a->stores[store].end - m->a->stores[store].begin);
        m->bytes += live ? bytes : -bytes;
        m->is_live[store] = live;
    }
}

static void rewind_to_start(moment *m)
{
    const berth_analysis *a = m->a;
    memset(m->started, 0, a->streams * sizeof(uint32_t));
    memset(m->ended, 0, a->streams * sizeof(uint32_t));
    for (uint32_t store = 0; store < a->tensors; store++) {
        m->pending[store] = (a->stores[store].flags & BERTH_GRAPH_TO_END) != 0;
        for (uint32_t t = 0; t < a->streams; t++) {
            m->pending[store] += a->ends[(size_t)store * a->streams + t] != 0;
        }
        set_live(m, store, (a->stores[store].flags & BERTH_GRAPH_FROM_START) != 0);
    }
}

static const berth_node *node_at(const berth_analysis *a, uint32_t stream, uint32_t position)
{
    return &a->graph->nodes.items[a->by_stream[a->stream_start[stream] + position]];
}

static void end_node(moment *m, const berth_node *node, uint32_t *seen_at)
{
    const berth_analysis *a = m->a;
    for (uint32_t k = 0; k < node->inputs.count + node->products.count; k++) {
        uint32_t store = a->store_of[a->graph->indexes.items[node->inputs.first + k]];
        uint32_t *pending = &m->pending[store];
        /* A node may name a store several times. */
        if (a->ends[(size_t)store * a->streams + node->stream] == node->position + 1 &&
            seen_at[store] == 0) {
            seen_at[store] = 1;
            set_live(m, store, --*pending != 0);
        }
    }
    for (uint32_t k = 0; k < node->inputs.count + node->products.count; k++) {
        seen_at[a->store_of[a->graph->indexes.items[node->inputs.first + k]]] = 0;
    }
}

/* Moves on to the first moment at which the node has started. */
static void reach(moment *m, uint32_t index, uint32_t *marks)
{
    const berth_analysis *a = m->a;
    const uint32_t *clock = berth_clock_of(a, index);
    for (uint32_t t = 0; t < a->streams; t++) {
        while (m->started[t] < clock[t] + (t == a->graph->nodes.items[index].stream)) {
            const berth_node *node = node_at(a, t, m->started[t]++);
            for (uint32_t k = 0; k < node->products.count; k++) {
                set_live(m, a->store_of[a->graph->indexes.items[node->products.first + k]], true);
            }
        }
    }
    for (uint32_t t = 0; t < a->streams; t++) {
        while (m->ended[t] < clock[t]) {
            end_node(m, node_at(a, t, m->ended[t]++), marks);
        }
    }
}

/* Goes to the moment in `started`, as far as the streams other than `free_stream` call for. */
static void go_to(moment *m, const uint32_t *started, uint32_t free_stream, uint32_t *marks)
{
    rewind_to_start(m);
    for (uint32_t t = 0; t < m->a->streams; t++) {
        if (t != free_stream && started[t] != 0) {
            reach(m, m->a->by_stream[m->a->stream_start[t] + started[t] - 1], marks);
        }
    }
}

static void sweep(moment *m, const uint32_t *nodes, uint32_t count, uint32_t *best,
                  berth_peak *peak, uint32_t *marks)
{
    for (uint32_t k = 0; k < count; k++) {
        reach(m, nodes[k], marks);
        if (m->bytes > peak->bytes) {
            memcpy(best, m->started, m->a->streams * sizeof(uint32_t));
            peak->bytes = m->bytes;
            peak->time = nodes[k];
        }
    }
}

berth_status berth_analysis_peak(berth_analysis *a, berth_peak *peak)
{
    moment m = {.a = a};
    uint32_t *best = NULL;
    uint32_t *marks = NULL;
    BERTH_TAKE(&a->scratch, m.started, a->streams);
    BERTH_TAKE(&a->scratch, m.ended, a->streams);
    BERTH_TAKE(&a->scratch, m.pending, a->tensors);
    BERTH_TAKE(&a->scratch, m.is_live, a->tensors);
    BERTH_TAKE(&a->scratch, best, a->streams);
    BERTH_TAKE(&a->scratch, marks, a->tensors);
    BERTH_TAKEN(&a->scratch);
    rewind_to_start(&m);
    peak->time = 0;
    peak->bytes = m.bytes;
    sweep(&m, a->order, a->nodes, best, peak, marks);
    for (uint32_t i = 0, idle = 0; a->streams > 1 && i < MOST_SWEEPS && idle < a->streams; i++) {
        uint32_t t = i % a->streams;
        uint64_t before = peak->bytes;
        go_to(&m, best, t, marks);
        sweep(&m, a->by_stream + a->stream_start[t], a->graph->streams.items[t].count, best, peak,
              marks);
        idle = peak->bytes > before ? 0 : idle + 1;
    }
    if (peak->by_tensor != NULL) {
        go_to(&m, best, BERTH_NONE, marks);
        for (uint32_t i = 0; i < a->tensors; i++) {
            peak->by_tensor[i] =
                m.is_live[i] ? (uint64_t)(a->stores[i].end - a->stores[i].begin) : 0;
        }
    }
    return BERTH_OK;
}
