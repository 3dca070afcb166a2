/* A linear map with a block-diagonal matrix, of which only the blocks are stored. */
#pragma once

#include "graph/graph.h"

/* The weight's rows and x's columns are each cut into width(x) / width(weight) runs. Run i of the result is run i of x
 * times the transpose of run i of the weight. */
Tensor *block_linear(Scope *s, Tensor *x, Tensor *weight);
