/* The router of a mixture of experts: its settings, its parameters and what it reports after a step. */
#pragma once

#include "graph/ops/experts.h"
#include "layers/layer.h"

typedef struct RouterConfig {
    int experts;
    Route rule;                        /* its settings only */
    float coefficients[ROUTER_LOSSES]; /* for one run of the layer */
    bool linear_bias, expert_bias;
    float bias_rate;
    int64_t table_rows; /* above 0: experts are looked up by token id */
    int route_index;    /* in replayed and recorded routes; -1 in an MTP block */
    bool logs_per_layer;
} RouterConfig;

RouterConfig router_resolve(Settings *settings, const SharedConfig *shared, LayerPlace place);

/* `s` is the scope "mlp" of the layer, in which the experts run too. */
Routing router_forward(Scope *s, const RouterConfig *c, Tensor *x, const Batch *batch);

/* Adds to the step's metrics, and moves the expert bias. */
bool router_review(const RouterConfig *c, const Review *review, Error *err);
