/* Linear maps and table look-ups. */
#pragma once

#include "graph/graph.h"

/* x weight^T + bias: [tokens, in] -> [tokens, out], with the weight's sections. `bias` may be NULL. */
Tensor *linear(Scope *s, Tensor *x, Tensor *weight, Tensor *bias);

/* The same product with an fp32 result, and rows without padding. */
Tensor *linear_logits(Scope *s, Tensor *x, Tensor *weight, Tensor *bias);

/* Rows `ids` of `table`. Only a parameter gets a gradient from it. */
Tensor *embed(Scope *s, Tensor *table, Tensor *ids);
