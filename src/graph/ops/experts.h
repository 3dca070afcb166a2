/* A mixture of experts: choosing them, and running them. See kernels/operands/experts.h for the formulas. */
#pragma once

#include "graph/ops/batch.h"

/* The statistics that these operations leave under their scope's name. */
#define ROUTER_TERMS_STATISTIC "router_terms" /* Balance.terms */
#define EXPERT_LOAD_STATISTIC "expert_load"   /* SortPairs.load */

typedef struct Routing {
    Tensor *chosen, *weights; /* [tokens, k] */
} Routing;

typedef struct RouterInputs {
    Tensor *logits;
    Tensor *bias, *table, *replayed; /* each optional */
    const float *coefficients;       /* [ROUTER_LOSSES] */
} RouterInputs;

/* `rule` holds the settings of a Route. In training, the auxiliary losses join the logits' gradient. */
Routing route(Scope *s, const Route *rule, const RouterInputs *inputs, const Batch *batch);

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
