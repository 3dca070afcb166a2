/* The MLP, as the dense layer and the experts share it: W2 f(W1 x), or gated, W2 (f(a) * b) with [a | b] = W1 x. */
#pragma once

#include "layers/layer.h"

typedef struct MlpConfig {
    int64_t inner;
    Activation function;
    bool gated, biased;
    float clamp;
} MlpConfig;

/* The model's dense MLP. The caller settles the width that it uses. */
MlpConfig mlp_resolve(Settings *settings, const SharedConfig *shared);

/* The rows of W1. They live as long as the graph. */
Sections mlp_sections(Scope *s, const MlpConfig *c);

/* Declares linear_fc1 and linear_fc2, and applies them. */
Tensor *mlp_apply(Scope *s, const MlpConfig *c, Tensor *x);
