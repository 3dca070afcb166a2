/* The memory plan: every activation, and every kernel's scratch, gets a place in one workspace. It needs no device. */
#pragma once

#include "graph/graph.h"

typedef struct MemoryPlan {
    size_t passing_bytes; /* for all tensors, unless the graph has slots */
    size_t slot_bytes;    /* then, for those that are pinned or that last from one pass to the other */
} MemoryPlan;

/* Sets the `offset` of each tensor that lives in the workspace, so that two share bytes only if no node lies in the
 * lifetimes of both. */
MemoryPlan graph_plan(Graph *graph);
