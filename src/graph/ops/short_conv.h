/* The short convolution of the recurrent mixers. Its formula is in kernels/operands/scan.h. A scope has room for the
 * cached history of one. */
#pragma once

#include "graph/ops/batch.h"

/* Keeps x's sections. `bias` may be NULL. */
Tensor *short_conv(Scope *s, Tensor *x, Tensor *weight, Tensor *bias, const Batch *batch);

/* For adjoints: binds and adds a node made by node_like, whose operands begin with a ShortConv. */
void add_short_conv_backward(Node *node);
