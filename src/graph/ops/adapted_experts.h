/* Experts with adapters. The fused kernel has no room for them, so its steps are operations of their own here. */
#pragma once

#include "graph/ops/experts.h"

bool experts_have_adapters(Scope *s, const ExpertWeights *weights);

/* As routed_experts. `pair_weights` is Routing.weights. */
Tensor *adapted_experts(Scope *s, Tensor *x, const SortedPairs *pairs, Tensor *pair_weights,
                        const ExpertWeights *weights, Tensor *base);
