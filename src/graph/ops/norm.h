/* Norms: of the residual stream, with its addition folded in, and of a mixer's heads, with their gate. */
#pragma once

#include "graph/node.h"

/* A norm's parameters and settings. */
typedef struct NormWeights {
    Tensor *weight;
    Tensor *bias; /* LayerNorm's, which also subtracts the mean; NULL for RMSNorm */
    bool zero_centred;
    float eps;
} NormWeights;

/* Adds `delta`, unless it is NULL, to `*stream`, which it replaces, and returns the norm of the sum. */
Tensor *add_norm(Scope *s, Tensor **stream, Tensor *delta, const NormWeights *weights);

/* The norm of each run of columns that is as wide as the weight. */
Tensor *head_norm(Scope *s, Tensor *x, const NormWeights *weights);

/* See GatedNorm. */
Tensor *gated_norm(Scope *s, Tensor *x, Tensor *z, const NormWeights *weights, int64_t group, Activation gate,
                   bool gate_first);

/* For operations with a norm folded in: bind its Gain in the forward node, and in the backward. */
void reads_gain(Node *node, Gain *field, const NormWeights *weights);
void gain_adjoint(Node *node, Gain *field);
