/* Tensor parallelism. A layer takes all tokens, works on its share of heads or hidden units, and gives a partial
 * result, which the stack sums. A gradient of what every tensor rank holds alike is always partial too: the true one is
 * the sum over those ranks. So each operation here is linear and its adjoint is another of them, and the gradients of
 * all parameters that are not cut are summed. With one tensor rank they add no node. */
#pragma once

#include "graph/graph.h"

/* In any group, where NULL counts as one of this rank alone: all ranks' rows, one below the other; and their sum. */
Tensor *gather_over(Scope *s, Group *group, Tensor *x);
Tensor *sum_over(Scope *s, Group *group, Tensor *x);

Group *tensor_group(const Scope *s);

/* This rank's share of so many heads or channels. */
int64_t tensor_share(const Scope *s, int64_t count);

/* From how tokens lie between layers (under sequence parallelism, a run on each rank) to all tokens on every rank. */
Tensor *gather_tokens(Scope *s, Tensor *x);

/* The sum of partial results, as tokens lie between layers; and the same with all tokens on every rank. */
Tensor *sum_partial(Scope *s, Tensor *x);
Tensor *sum_everywhere(Scope *s, Tensor *x);

/* Partial results that add up to: what all ranks hold alike; and the `whole` columns of which each holds a share. */
Tensor *as_partial(Scope *s, Tensor *x);
Tensor *among_columns(Scope *s, Tensor *x, int64_t whole);
