/* Operands of products that do, on the way, the work of the kernel that would follow them. Each kernel is optional: a
 * back end may lack it, and it may return false, having done nothing, for operands that it has no quick form for. The
 * caller then launches the parts. The choice depends on shapes, types and alignments alone. */
#pragma once

#include "kernels/operands/dense.h"

/* Forward: `product` is x weight^T, and `activate` reads the two halves of its columns; if `activate.y` is absent,
 * only the product is stored. Backward: `product` gives `activate.dy`, which need not be stored. */
typedef struct LinearActivate {
    Matmul product;
    Activate activate;
} LinearActivate;

/* TokenLoss of the logits x weight^T, with `scale` 1 and no entropy. With d_logits their gradient:
 *     dx = d_logits weight;    d_weight += d_logits^T x,  or with `overwrite`,  = */
typedef struct LinearLoss {
    Matrix x, weight;
    const int32_t *labels;
    float *logprob;
    const float *d_logprob;
    Matrix logits;       /* [x.rows, weight.rows], for the kernel's own use */
    Matrix dx, d_weight; /* each optional */
    bool overwrite;
} LinearLoss;
