/* The memory plan: every activation, and every kernel's scratch, gets a place in one workspace. It needs no device. */
#pragma once

#include "graph/graph.h"

/* Sets the `offset` of each tensor that lives in the workspace, so that two share bytes only if no node lies in the
 * lifetimes of both. Returns the workspace's size. */
size_t graph_plan(Graph *graph);
