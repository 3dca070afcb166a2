/* Softmax attention. Its formula is in kernels/operands/attention.h. */
#pragma once

#include "graph/ops/batch.h"

typedef struct AttentionInputs {
    Tensor *q, *k, *v;
    Tensor *sinks; /* optional */
    int64_t heads, kv_heads, window;
    float scale, dropout;
} AttentionInputs;

#define MAX_LOGIT_STATISTIC "max_logit" /* [heads], if the batch asks for it */

/* With caches it also stores the keys and values, and a decoding step attends to all that are stored. */
Tensor *attention(Scope *s, const AttentionInputs *inputs, const Batch *batch);
