/* Linear maps and table look-ups. */
#pragma once

#include "graph/graph.h"

/* x weight^T + bias: [tokens, in] -> [tokens, out], with the weight's sections. `bias` may be NULL. */
Tensor *linear(Scope *s, Tensor *x, Tensor *weight, Tensor *bias);

/* The same product with an fp32 result, and rows without padding. */
Tensor *linear_logits(Scope *s, Tensor *x, Tensor *weight, Tensor *bias);

/* Where this rank's rows of a table begin, if it is a parameter that is cut by rows; else 0. */
int64_t first_row_held(const Tensor *table);

/* Rows `ids` of `table`, and zeros for those that another rank holds. Only a parameter gets a gradient from it. */
Tensor *embed(Scope *s, Tensor *table, Tensor *ids);
