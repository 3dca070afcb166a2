/* Operands of the recurrent mixers' kernels: Gated DeltaNet, Kimi Delta Attention and Mamba-2.
 * State is optional. A document reads it if its `past` is above 0 (else it starts from zeros), and writes it if its
 * `slot` is not -1. */
#pragma once

#include "kernels/borders.h"
#include "kernels/matrix.h"

/* By channel: y[t] = silu(bias + sum over j < width of weight[channel, j] * x[t - (width - 1) + j]).
 * The last tap meets the current token. Before its document x is 0, or the history. */
typedef struct ShortConv {
    Borders borders;
    int width;
    const float *weight; /* [channels, width] */
    const float *bias;   /* optional */
    Matrix x, y;
    float *history; /* optional, forward only: [slots, width - 1, channels], the last inputs, oldest first */
    Matrix dy, dx;
    float *d_weight, *d_bias;
} ShortConv;

/* Turns projections into a scan's gates. With x = raw_decay + dt_bias, and a = exp(a_log[the column's head]):
 *     step = clamp(softplus(x), step_min, step_max)      softplus(x) = x above 20; no gradient where clamped
 *     log_decay = -a * step,  or if lower_bound < 0,  lower_bound * sigmoid(a * x)
 *     beta = sigmoid(raw_beta),  or without raw_beta,  step (Mamba-2) */
typedef struct ScanGates {
    int heads;
    float lower_bound, step_min, step_max;
    const float *a_log;     /* [heads] */
    const float *dt_bias;   /* [raw_decay.cols] */
    Matrix raw_decay;       /* [tokens, heads], or [tokens, heads * key_dim] for a gate on each channel */
    Matrix raw_beta;        /* [tokens, heads], optional */
    Matrix log_decay, beta; /* fp32, as are their gradients */
    Matrix d_log_decay, d_beta, d_raw_decay, d_raw_beta;
    float *d_a_log, *d_dt_bias;
} ScanGates;

typedef enum ScanRule {
    SCAN_DELTA,    /* u_t = beta_t (v_t - S^T k_t): Gated DeltaNet and KDA */
    SCAN_ADDITIVE, /* u_t = beta_t v_t: Mamba-2, with q = C, k = B, v = x and beta its step */
} ScanRule;

/* For each value head, with a state S of [key_dim, value_dim]:
 *     S <- diag(exp(log_decay_t)) S;    S <- S + k_t u_t^T;    o_t = scale * S^T q_t + skip * v_t
 * Value head i reads key head i / (value_heads / key_heads). With `normalise_qk`, each head of q and k is first
 * divided by sqrt(its sum of squares + SCAN_NORM_EPSILON). Any log_decay <= 0 gives finite, right results, and no
 * output depends on a later token, even through rounding. */
typedef struct Scan {
    Borders borders;
    ScanRule rule;
    int key_heads, value_heads, key_dim, value_dim;
    bool normalise_qk;
    float scale;
    const float *skip; /* [value_heads], optional */
    Matrix q, k;       /* [tokens, key_heads * key_dim] */
    Matrix v, o;       /* [tokens, value_heads * value_dim]; the backward pass does not read o */
    Matrix log_decay;  /* fp32 [tokens, value_heads], or under SCAN_DELTA [tokens, value_heads * key_dim] */
    Matrix beta;       /* fp32 [tokens, value_heads] */
    void *kept;        /* scan_kept_bytes of the back end's own, aligned; NULL if no backward pass follows */

    /* Optional, [slots, value_heads, key_dim, value_dim]. Without a backward pass the two may be the same. */
    const float *initial_state;
    float *final_state;

    Matrix d_o, dq, dk, dv;
    Matrix d_log_decay, d_beta; /* fp32 */
    float *d_skip;
    const float *d_final_state; /* optional */
    float *d_initial_state;     /* optional; written for the documents that read a state */
} Scan;

#define SCAN_NORM_EPSILON 1e-6F

/* Whether each key channel has a decay of its own. */
PORTABLE_INLINE bool scan_has_channel_gate(const Scan *op) {
    return op->log_decay.cols != op->value_heads;
}

typedef enum ScanSum { SUM_DECAYS, SUM_TOKENS, SUM_STATE_SQUARES, SUM_STATES, SCAN_SUMS } ScanSum;

/* A scan's statistics. Each real token adds its mean of exp(log_decay) to sums[SUM_DECAYS], and 1 to sums[SUM_TOKENS].
 * Each document that has a slot adds its state's mean square to sums[SUM_STATE_SQUARES], and 1 to sums[SUM_STATES]. */
typedef struct ScanTally {
    Borders borders;
    const int32_t *is_real; /* [tokens] */
    Matrix log_decay;       /* fp32 */
    const float *states;    /* [slots, state_elements] */
    int64_t state_elements;
    double *sums;
} ScanTally;
