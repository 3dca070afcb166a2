/* The largest attention logits of a step, and QK clip (Kimi Team, 2025), which scales down the queries and keys of the
 * heads whose logits passed a threshold. */
#pragma once

#include "layers/layer.h"

/* Rows that feed one side of a logit: for group g, [first + g * period, + count). A group with eta < 1 multiplies them
 * by eta^alpha if they meet clipped keys, by eta^(1 - alpha) if they are such keys, and else by eta. */
typedef struct ClippedRows {
    const char *param; /* under the layer's scope */
    int64_t first, period, count;
    enum { CLIP_QUERIES, CLIP_KEYS, CLIP_ALONE } share;
} ClippedRows;

typedef struct QkClip {
    int64_t heads;
    int64_t groups; /* equal runs of heads, each with one eta */
    const ClippedRows *rows;
    size_t count;
} QkClip;

/* Reports the logits of the attention in the layer's scope self_attention, and under --qk-clip scales its weights. */
void review_logits(const Review *review, const QkClip *clip);
