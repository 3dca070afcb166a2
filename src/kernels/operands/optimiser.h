/* Operands of the kernels that update weights. All arrays are flat and aligned to 16 bytes. */
#pragma once

#include "base/dtype.h"

/* *total += the sum of x^2 */
typedef struct SumSquares {
    const float *x;
    int64_t count;
    double *total;
} SumSquares;

/* The copy of a parameter that the layers read: the master's values rounded to `precision`, stored as `dtype`,
 * which is `precision` or fp32. */
typedef struct WorkingCopy {
    void *data; /* NULL: the layers read the master itself */
    DType dtype, precision;
} WorkingCopy;

typedef struct CastWeights {
    const float *master;
    WorkingCopy working;
    int64_t count;
} CastWeights;

/* What changes from step to step. It lies in the device's memory. */
typedef struct UpdateScalars {
    double gradient_squares; /* of the whole model, as stored: before unscaling and clipping */
    float gradient_scale;    /* undoes a loss scale */
    float max_norm;          /* 0: no clipping */
    float learning_rate, weight_decay;
    float first_correction, second_correction; /* 1 - beta^step */
} UpdateScalars;

/* With n = gradient_scale * sqrt(gradient_squares), g = gradient * gradient_scale * min(1, max_norm / (n + 1e-6)):
 *     m = beta1 m + (1 - beta1) g;    v = beta2 v + (1 - beta2) g^2
 *     master = master (1 - rate * decay) - rate (m / first_correction) / (sqrt(v / second_correction) + eps)
 * It then refreshes the working copy and clears the gradient. If n is not finite it only clears the gradient. */
typedef struct AdamW {
    const UpdateScalars *scalars;
    float beta1, beta2, eps;
    float beta1_complement, beta2_complement; /* 1 - beta, formed in double */
    bool decays;
    float *master, *gradient, *m, *v;
    WorkingCopy working;
    int64_t count;
} AdamW;
