/* How layers read from the residual and add to it. It is one stream, a plain sum; or with hyper-connections, several,
 * which each layer reads, mixes and adds to by weights that depend on the token (Xie et al., 2026). */
#pragma once

#include "layers/layer.h"

typedef struct ResidualForm ResidualForm;

typedef struct ResidualConfig {
    const ResidualForm *form;
    bool fp32;
    StreamWeights streams; /* the settings of hyper-connections */
    float norm_eps;
} ResidualConfig;

ResidualConfig residual_configure(Settings *settings, const SharedConfig *shared);

typedef struct Residual {
    const ResidualConfig *config;
    const Batch *batch;
    Tensor *streams; /* after a read: all that the layers so far leave to the rest, and so what recomputation keeps */
    Tensor *pending; /* the form's own */
    Tensor *onward;  /* after finish: what the next depth of multi-token prediction reads */
} Residual;

/* A stack calls start; then for each layer, in its scope, read and add; and then finish. A depth of multi-token
 * prediction begins with start_depth, from its normed embedding and what the stack before it passed onward. */
struct ResidualForm {
    void (*start)(Scope *s, Residual *residual, Tensor *x);
    void (*start_depth)(Scope *s, Residual *residual, Tensor *ahead, Tensor *onward, const NormWeights *norm);
    Tensor *(*read)(Scope *s, Residual *residual, const NormWeights *norm); /* returns the layer's input */
    void (*add)(Scope *s, Residual *residual, Tensor *delta);
    Tensor *(*finish)(Scope *s, Residual *residual, const NormWeights *norm); /* returns the stack's output */

    /* In place of finish, where a pipeline's segment ends: all that the next needs, which takes it for its streams. */
    Tensor *(*settle)(Scope *s, Residual *residual);
};
