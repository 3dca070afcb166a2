/* Operands of the kernels that treat every token alone. */
#pragma once

#include <math.h>

#include "base/random.h"
#include "kernels/matrix.h"

/* c = op(a) op(b) + bias, or c += op(a) op(b). `a` and `b` have one type; `c` has that type or is fp32. */
typedef struct Matmul {
    Matrix a, b, c;
    bool transpose_a, transpose_b;
    bool accumulate;
    const float *bias; /* [c.cols], optional; never with `accumulate` */

    /* Optional, of c's shape and type, with neither of the last two nor an empty product:
     * c = product_factor * op(a) op(b) + addend_factor * addend. */
    Matrix addend;
    float product_factor, addend_factor;

    /* So many more products follow, none empty or with a bias. Each operand has their matrices below its own. */
    int further;
} Matmul;

/* One of the products of a stack, from 0 to `further`. */
PORTABLE_INLINE Matmul matmul_in_stack(Matmul op, int index) {
    op.a = matrix_rows(op.a, index * op.a.rows, op.a.rows);
    op.b = matrix_rows(op.b, index * op.b.rows, op.b.rows);
    op.c = matrix_rows(op.c, index * op.c.rows, op.c.rows);
    op.addend = matrix_rows(op.addend, index * op.addend.rows, op.addend.rows);
    op.further = 0;
    return op;
}

/* sums[j] += sum over rows of x[., j] */
typedef struct ColumnSum {
    Matrix x;
    float *sums;
} ColumnSum;

/* y = scale * (a + b). A missing `a` or `b` counts as 0, so this also copies, casts and clears. Each of the three is
 * fp32 or the one 16-bit type, and `y` may be `a` or `b`. */
typedef struct Combine {
    Matrix a, b, y;
    float scale;
} Combine;

/* y[t] = table[ids[t] - first_id], or zeros if the table has no such row. Backward: that row of d_table += dy[t]. */
typedef struct Embed {
    const int32_t *ids;
    Matrix table, y;
    Matrix dy, d_table; /* d_table is fp32 */
    int64_t first_id;
} Embed;

/* The row of a table of `rows` that token t takes, or `rows` if there is none. */
PORTABLE_INLINE int64_t embed_row(const Embed *op, int64_t t, int64_t rows) {
    const int64_t row = op->ids[t] - op->first_id;
    return row >= 0 && row < rows ? row : rows;
}

typedef enum Activation {
    ACT_SILU,
    ACT_SIGMOID,
    ACT_GELU,      /* exact, by erf */
    ACT_GELU_TANH, /* the tanh approximation */
    ACT_SQUARED_RELU,
} Activation;

/* y = f(x), or with `up`, y = f(x) * up. If `x` is narrower than `up`, each of its columns gates an equal run of
 * consecutive columns (a head). With clamp > 0, first x = min(x, clamp) and up = clamp(up, -clamp, clamp). */
typedef struct Activate {
    Activation function;
    float clamp;
    Matrix x, up, y;
    Matrix dy, dx, d_up, y_again;
} Activate;

/* A clamp in the form that kernels compare with. */
PORTABLE_INLINE float clamp_or_infinity(float clamp) {
    return clamp > 0 ? clamp : INFINITY;
}

/* What makes one micro-batch's masks differ from another's. It lies in the device's memory. */
typedef struct DropoutClock {
    uint64_t seed;
    uint64_t first_token; /* of this batch, counted over the whole run, so that batching changes no mask */
} DropoutClock;

typedef struct DropoutSite {
    float rate; /* 0: off */
    uint64_t salt;
    const DropoutClock *clock;
    int64_t first_head; /* of a rank that has only some heads, so that the layout changes no mask */
} DropoutSite;

/* The key for random_keep of a token of this batch; attention has one for each query head. */
PORTABLE_INLINE uint64_t dropout_row_key(const DropoutSite *site, int64_t token, int64_t head) {
    const uint64_t head_key = random_bits(site->clock->seed ^ site->salt, (uint64_t)(site->first_head + head));
    return random_bits(head_key, site->clock->first_token + (uint64_t)token);
}

/* y[t, j] = x[t, j] / (1 - rate) if random_keep(dropout_row_key(site, t, 0), j, rate), else 0. Its own backward. */
typedef struct Dropout {
    DropoutSite site;
    Matrix x, y;
} Dropout;

/* With p = softmax(logits[t] * scale): logprob[t] = log p[labels[t]] and entropy[t] = -sum p log p.
 * With `d_logprob`, the logits are then overwritten by the gradient of
 * sum over t of (d_logprob[t] * logprob[t] + d_entropy[t] * entropy[t]). The labels were checked against the columns.
 */
typedef struct TokenLoss {
    Matrix logits;
    float scale; /* 1 / temperature */
    const int32_t *labels;
    float *logprob;
    float *entropy;                     /* optional */
    const float *d_logprob, *d_entropy; /* optional */
} TokenLoss;
