/* Operands of softmax attention and of the rotary embedding before it. */
#pragma once

#include "kernels/borders.h"
#include "kernels/operands/norm.h"

/* For each head of x: with `normalise`, first x = gain * rms(x), with one gain for all heads. Then channels
 * [first, first + rotary_dim) turn in pairs, (a, b) -> (a cos - b sin, a sin + b cos), and the others are copied.
 * Pair i is channels (i, i + rotary_dim / 2) of those, or (2i, 2i + 1) if interleaved. rotary_dim may be 0. */
typedef struct Rope {
    int head_dim, first, rotary_dim;
    bool interleaved, normalise;
    Gain gain;
    const int32_t *positions; /* [tokens] */
    const float *turns;       /* [positions, rotary_dim]: the cosines of a position's pairs, then their sines */
    Matrix x, y;              /* the backward pass reads x only with `normalise` */
    Matrix dy, dx;
} Rope;

/* Head i of y is head i of `own`, followed by all of `shared`. */
typedef struct JoinHeads {
    int heads, own_dim, shared_dim;
    Matrix own, shared, y; /* the backward pass reads none of these */
    Matrix dy, d_own, d_shared;
} JoinHeads;

/* Causal attention inside each document. Query head i reads KV head i / (heads / kv_heads). Over the visible j,
 * which are t - window < j <= t, with s_tj = scale * q_t . k_j:
 *     log_sum[t] = log(sum of exp(s_tj) + exp(sink));    o_t = sum of exp(s_tj - log_sum[t]) v_j
 * Dropout acts on those weights, by random_keep(dropout_row_key(site, t, head), j's place in its document, rate).
 *
 * cache_store copies k and v to row slot * cache_capacity + past + (the token's place in the batch's part of its
 * document) of the caches. cache_attention, which follows it, is `attention` with keys and values from the caches,
 * earlier batches' included; it has no log_sum, max_logit or dropout, and gives zeros for a document with no slot. */
typedef struct Attention {
    Borders borders;
    int heads, kv_heads, key_dim, value_dim;
    float scale;
    int window;         /* 0: the whole document */
    const float *sinks; /* [heads], optional */
    DropoutSite dropout;
    Matrix q, k, v;
    Matrix o;               /* kept */
    float *log_sum;         /* kept; [heads, tokens] */
    float *max_logit;       /* optional, [heads]: raised to the largest visible s_tj of the real tokens */
    const int32_t *is_real; /* [tokens], with max_logit: 0 for padding */

    Matrix key_cache, value_cache; /* [slots * cache_capacity, the width of k or v] */
    int64_t cache_capacity;

    Matrix d_o, dq, dk, dv;
    float *d_sinks;
} Attention;
