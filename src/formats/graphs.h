/* Graphs as text. docs/formats.md describes the file. */
#ifndef BERTH_FORMATS_GRAPHS_H
#define BERTH_FORMATS_GRAPHS_H
#include "formats/csv.h"
#include "formats/output.h"
#include "plan/problem.h"

#define BERTH_GRAPH_SIGNATURE "berth-graph"

/* The reader is at the line with the signature, and the problem is empty. */
berth_status berth_graphs_read(berth_csv *lines, berth_problem *problem);
/* `plan` may be NULL. */
void berth_graphs_write(berth_output *output, const berth_problem *problem, const berth_plan *plan);

#endif
