/* Operands of the kernels that update weights. All arrays are flat; but for Muon's, they are aligned to 16 bytes. */
#pragma once

#include <math.h>

#include "base/dtype.h"
#include "base/random.h"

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
    float *master;
    WorkingCopy working;
    int64_t count;
} CastWeights;

/* master[i] = drawn_weight(i), and the working copy to match. Either of the two may be absent. */
typedef struct DrawWeights {
    CastWeights weights;
    uint64_t key;
    float deviation;
    /* Which elements of the whole parameter these are: from `first` on, or with `run`, the first `run` of each
     * `period`, less the first `skipped` of those. */
    int64_t first, run, period, skipped;
} DrawWeights;

PORTABLE_INLINE float drawn_weight(const DrawWeights *op, int64_t i) {
    i += op->skipped;
    if (op->run > 0) i = i / op->run * op->period + i % op->run;
    return op->deviation * random_normal(op->key, (uint64_t)(op->first + i));
}

enum { CLIP_GROUPS = 2, RATE_GROUPS = 2 };

/* What changes from step to step. It lies in the device's memory. */
typedef struct UpdateScalars {
    double gradient_squares[CLIP_GROUPS]; /* as stored: before unscaling and clipping */
    double gradient_scale;                /* undoes a loss scale */
    float max_norm;                       /* 0: no clipping */
    float learning_rates[RATE_GROUPS], weight_decay;
    float first_correction, second_correction; /* 1 - beta^step */
} UpdateScalars;

/* What every optimiser has. With n = gradient_scale * sqrt(gradient_squares[clip_group]), it takes
 *     g = gradient * gradient_scale * min(1, max_norm / (n + 1e-6))
 * and from that a direction d. With rate = learning_rates[rate_group]:
 *     master = master (1 - rate * decay) - rate d
 * It then refreshes the working copy and clears the gradient. If the squares of any group are not finite, the step is
 * skipped: it only clears the gradient. */
typedef struct Update {
    const UpdateScalars *scalars;
    int clip_group, rate_group;
    bool decays;
    float *master, *gradient;
    WorkingCopy working;
} Update;

PORTABLE_INLINE bool update_is_skipped(const Update *update) {
    double all = 0;
    for (int group = 0; group < CLIP_GROUPS; group++) all += update->scalars->gradient_squares[group];
    return !isfinite(all);
}

/* g / gradient */
PORTABLE_INLINE double update_gradient_factor(const Update *update) {
    const UpdateScalars *s = update->scalars;
    const double norm = s->gradient_scale * sqrt(s->gradient_squares[update->clip_group]);
    return s->gradient_scale * (s->max_norm > 0 ? fmin(1.0, s->max_norm / (norm + 1e-6)) : 1.0);
}

/*     m = beta1 m + (1 - beta1) g;    v = beta2 v + (1 - beta2) g^2
 *     d = (m / first_correction) / (sqrt(v / second_correction) + eps) */
typedef struct AdamW {
    Update update;
    float beta1, beta2, eps;
    float beta1_complement, beta2_complement; /* 1 - beta, formed in double */
    float *m, *v;
    int64_t count;
    bool leaves_gradient; /* as it is, where it would clear it */
} AdamW;

#define MUON_LEAST_NORM 1e-7

/* The two ends of Muon's update, for matrices that lie end to end. Between them the caller orthogonalises each of x.
 *     muon_start:    m = momentum m + (1 - momentum) g;    u = m, or with `nesterov`, momentum m + (1 - momentum) g
 *                    x = u / max(the norm of its matrix, MUON_LEAST_NORM), or 0 in a skipped step; clears the gradient
 *     muon_finish:   d = scale * x */
typedef struct Muon {
    Update update;
    float momentum, momentum_complement;
    bool nesterov;
    float scale;
    float *m;
    void *x;
    DType x_dtype; /* fp32, or on a GPU a 16-bit type */
    int64_t matrices, matrix_elements;
} Muon;
