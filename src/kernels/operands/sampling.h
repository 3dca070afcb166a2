/* Operands of the kernels that only sampling needs. */
#pragma once

#include "kernels/matrix.h"

/* One token to be drawn. It lies in the device's memory, so that one recorded program serves every setting. */
typedef struct Draw {
    double uniform;      /* in (0, 1) */
    int32_t row;         /* of the logits; -1: nothing is drawn, and both results are 0 */
    int32_t top_k;       /* 0: no limit */
    float top_p;         /* 1: no limit */
    float scale;         /* 1 / temperature; 0 takes the likeliest token, the lowest id on a tie */
    float logprob_scale; /* above 0 */
} Draw;

/* A token weighs exp(scale * logit). The top_k heaviest are kept, and of those the fewest that have top_p of their
 * weight; tokens of equal weight are kept or dropped together. The kept tokens share the interval (0, 1) in the order
 * of their ids, and the one on which `uniform` falls is drawn.
 *     logprob = log softmax(logprob_scale * logits)[token], over all tokens
 * If a logit is NaN or +infinity, the token is some column and its logprob is not finite. */
typedef struct DrawTokens {
    Matrix logits; /* fp32 */
    int64_t count;
    const Draw *draws;
    int32_t *tokens;
    float *logprobs;
} DrawTokens;

/* Slot i of a cache becomes a copy of slot sources[i], unless that is -1. No slot is both read and written. */
typedef struct CopySlots {
    void *cache;
    int64_t slots, slot_bytes;
    const int32_t *sources;
} CopySlots;
