/* The first product of a step writes a matrix's gradient rather than add to it. That spares clearing the gradient after
 * an update, and reading the zeros back. See Param.gradient_stale. */
#pragma once

#include "graph/graph.h"

/* Before nodes [first, end) run: tells each whether it overwrites, and queues the clearing of the stale gradients that
 * they add to. Returns a hash of which nodes overwrite, or 0 if none does. */
uint64_t choose_overwriting_nodes(const Graph *graph, int64_t first, int64_t end);
