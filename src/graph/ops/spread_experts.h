/* Routed experts that lie on several ranks. Each pair's token travels to its expert, and the result comes back:
 *     x -> its pairs, by receiver -> all-to-all -> routed_experts, with one expert each -> all-to-all -> sum by token
 * The middle is in the graph twice: for the first round, as any other nodes, and in a loop for any further rounds,
 * which keeps nothing and so is computed again in the backward pass. */
#pragma once

#include "graph/ops/experts.h"

/* As routed_experts, under any layout. With tensor ranks the result is partial, as `base` must be. */
Tensor *spread_experts(Scope *s, Tensor *x, Routing routing, const ExpertWeights *weights, Tensor *base,
                       const Batch *batch);
