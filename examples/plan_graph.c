/* Plans a graph in which a second stream reads a tensor while the first goes on. */
#include <berth/berth.h>

#include <inttypes.h>
#include <stdio.h>

enum { A, B, C, SUM, TENSORS };

int main(void)
{
    const berth_graph_tensor tensors[TENSORS] = {
        {sizeof(berth_graph_tensor), "a", 4096, .alignment = 512},
        {sizeof(berth_graph_tensor), "b", 4096, .alignment = 512},
        {sizeof(berth_graph_tensor), "c", 4096, .alignment = 512},
        {sizeof(berth_graph_tensor), "sum", 512, .alignment = 512, .flags = BERTH_GRAPH_TO_END},
    };
    const uint32_t t[TENSORS] = {A, B, C, SUM};
    const berth_graph_node nodes[] = {
        {sizeof(berth_graph_node), "load", 0, NULL, &t[A], .output_count = 1},
        {sizeof(berth_graph_node), "reduce", 1, &t[A], &t[SUM], .input_count = 1,
         .output_count = 1},
        {sizeof(berth_graph_node), "layer1", 0, &t[A], &t[B], .input_count = 1, .output_count = 1},
        {sizeof(berth_graph_node), "layer2", 0, &t[B], &t[C], .input_count = 1, .output_count = 1},
    };
    berth_problem *graph = NULL;
    berth_plan *plan = NULL;
    berth_plan_info info = {.struct_size = sizeof(info)};
    bool fine = berth_graph_create(&graph) == BERTH_OK;
    for (size_t i = 0; fine && i < TENSORS; i++) {
        fine = berth_graph_add_tensor(graph, &tensors[i], NULL) == BERTH_OK;
    }
    for (size_t i = 0; fine && i < sizeof(nodes) / sizeof(nodes[0]); i++) {
        fine = berth_graph_add_node(graph, &nodes[i], NULL) == BERTH_OK;
    }
    /* Without this event, "reduce" might still be reading a, so c could not take its bytes. */
    fine = fine && berth_graph_add_event(graph, 1, 3) == BERTH_OK &&
           berth_problem_solve(graph, NULL, &plan) == BERTH_OK &&
           berth_plan_get_info(plan, &info) == BERTH_OK;
    for (size_t i = 0; fine && i < TENSORS; i++) {
        printf("%s at %" PRIu64 "\n", tensors[i].id, berth_plan_offsets(plan)[i]);
    }
    if (fine) {
        printf("arena of %" PRIu64 " bytes%s\n", info.arena_bytes, info.optimal ? ", optimal" : "");
    } else {
        fprintf(stderr, "%s\n", berth_last_error());
    }
    berth_plan_destroy(plan);
    berth_problem_destroy(graph);
    return fine ? 0 : 1;
}
