/* Softmax attention and the rotary embedding. Their formulas are in kernels/operands/attention.h. */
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

typedef struct AttentionInputs {
    Tensor *q, *k, *v;
    Tensor *sinks; /* optional */
    int64_t heads, kv_heads, window;
    float scale, dropout;
} AttentionInputs;

#define MAX_LOGIT_STATISTIC "max_logit" /* [heads], if the batch asks for it */

/* With caches it also stores the keys and values, and a decoding step attends to all that are stored. */
Tensor *attention(Scope *s, const AttentionInputs *inputs, const Batch *batch);
