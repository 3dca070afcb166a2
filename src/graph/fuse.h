/* Joins a product and the activation that reads it into one node, where the device has a kernel for the pair. */
#pragma once

#include "graph/graph.h"

/* After graph_finish. */
void graph_fuse(Graph *graph);
