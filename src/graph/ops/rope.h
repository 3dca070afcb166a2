/* The rotary embedding, with an optional norm of each head. Its formula is in kernels/operands/attention.h. */
#pragma once

#include "graph/ops/batch.h"
#include "graph/ops/norm.h"

typedef struct RopeInputs {
    int64_t head_dim, first;
    Tensor *turns; /* [max_positions, rotary channels]; NULL: nothing turns */
    bool interleaved;
    const NormWeights *norm; /* optional: of each head, first */
} RopeInputs;

/* Returns `x` itself if there is nothing to do. */
Tensor *rope(Scope *s, Tensor *x, const RopeInputs *inputs, const Batch *batch);
