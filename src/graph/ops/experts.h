/* A mixture of experts: running those that were chosen. See kernels/operands/experts.h for the formulas. */
#pragma once

#include "graph/ops/route.h"

#define EXPERT_LOAD_STATISTIC "expert_load" /* SortPairs.load, under the scope's name */

/* The results of SortPairs. */
typedef struct SortedPairs {
    int top_k;
    Tensor *starts, *pair_at, *place_of;
} SortedPairs;

typedef struct ExpertWeights {
    Tensor *w1, *w2; /* stacked parameters */
    Tensor *b1, *b2; /* optional */
    Activation function;
    bool gated;
    float clamp;
} ExpertWeights;

/* base + the weighted sum of each token's experts of x. `base` may be NULL. */
Tensor *routed_experts(Scope *s, Tensor *x, Routing routing, const ExpertWeights *weights, Tensor *base,
                       const Batch *batch);

/* Only adds to the statistic of how many pairs each expert has, as routed_experts does on its way. */
void count_expert_load(Scope *s, Tensor *chosen, int experts, const Batch *batch);
