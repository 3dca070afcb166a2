/* Data parallelism, as nodes added to a finished graph. A visit is a stretch of nodes that use one unit's parameters.
 * - Where ranks hold whole gradients, a bucket's sum starts after its last visit, in a step's last micro-batch.
 * - Where they hold parts, each visit adds to a zeroed tensor, whose sum goes on during the next visit.
 * - Where they hold parts of the weights too, those are gathered into a tensor during the visit before. */
#pragma once

#include "graph/graph.h"

void graph_add_sharding(Graph *graph);
