/* The short convolution on a context rank, whose first tokens need inputs from the ranks before. */
#pragma once

#include "graph/ops/batch.h"

/* A node whose operands begin with a ShortConv, which the caller binds as it would without context ranks. */
Node *cut_conv_node(Scope *s, int64_t taps, const Tensor *x, const Batch *batch);
