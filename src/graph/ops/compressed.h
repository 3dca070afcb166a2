/* The operations of DeepSeek-V4's attention. Their formulas are in kernels/operands/compressed.h. With caches, each
 * keeps what later tokens need of its inputs; a scope has room for the caches of one of each. Entries, and the
 * choices among them, are the whole batch's on every context rank. */
#pragma once

#include "graph/ops/batch.h"

/* The rows of a Series of compressed entries. */
typedef struct Entries {
    Tensor *rows;      /* NULL: there are none */
    Tensor *positions; /* [1, rows] */
    int64_t ratio;
} Entries;

/* x is [values | gates], and `bias` is [ratio, as wide as the values]. */
Entries compress(Scope *s, Tensor *x, Tensor *bias, int64_t windows, const Batch *batch);

/* Each token's `count` best entries, or as many as a token of this batch can see. No gradient flows through it. */
Tensor *select_entries(Scope *s, Tensor *q, Tensor *weights, Entries keys, int64_t count, const Batch *batch);

typedef struct SparseInputs {
    Tensor *q, *tokens, *sinks;
    Entries entries;
    Tensor *chosen; /* optional */
    int64_t window;
    float scale, dropout;
} SparseInputs;

Tensor *sparse_attention(Scope *s, const SparseInputs *inputs, const Batch *batch);
