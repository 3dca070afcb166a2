/* Choosing a token's experts, and the router's auxiliary losses. See kernels/operands/experts.h for the formulas. */
#pragma once

#include "graph/ops/batch.h"

#define ROUTER_TERMS_STATISTIC "router_terms" /* Balance.terms, under the scope's name */
#define JOINT_ROUTER_SCOPE "joint"            /* with data ranks, this child's terms have the global balance */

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
