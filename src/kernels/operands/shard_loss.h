/* TokenLoss where ranks share the vocabulary. Each summarises its logits, they exchange the summaries, and each then
 * finishes for its own columns. */
#pragma once

#include "kernels/operands/dense.h"

#define LOWEST_SHIFTED_LOGIT (-128.0F) /* a z whose exponential is 0 in fp32 */

/* Of one token's logits, with z = scale * (logit - largest). */
typedef struct LogitSummary {
    float largest;
    float sum, weighted_sum; /* of exp(z), and of z exp(z) */
    float at_label;          /* the label's logit; 0 if it is elsewhere */
} LogitSummary;

/* shard_summary writes row `shard` of the summaries. shard_loss reads all their rows, and does what token_loss does. */
typedef struct ShardLoss {
    TokenLoss loss;   /* its labels are ids of the whole vocabulary */
    int64_t first_id; /* of its logits' first column */
    int shard, shards;
    LogitSummary *summaries; /* [shards, tokens] */
} ShardLoss;

/* The label's column, or -1. */
PORTABLE_INLINE int64_t label_column(const ShardLoss *op, int64_t t) {
    const int64_t column = op->loss.labels[t] - op->first_id;
    return column >= 0 && column < op->loss.logits.cols ? column : -1;
}

/* The summary of all of a token's logits. */
PORTABLE_INLINE LogitSummary merge_summaries(const ShardLoss *op, int64_t t) {
    const int64_t tokens = op->loss.logits.rows;
    LogitSummary all = {-INFINITY, 0, 0, 0};
    for (int i = 0; i < op->shards; i++) all.largest = fmaxf(all.largest, op->summaries[i * tokens + t].largest);
    for (int i = 0; i < op->shards; i++) {
        const LogitSummary part = op->summaries[i * tokens + t];
        const float shift = op->loss.scale * (part.largest - all.largest), factor = expf(shift);
        all.at_label += part.at_label;
        if (factor == 0) continue;
        all.sum += factor * part.sum;
        all.weighted_sum += factor * (part.weighted_sum + shift * part.sum);
    }
    return all;
}

PORTABLE_INLINE void write_scores(const TokenLoss *loss, int64_t t, LogitSummary all) {
    loss->logprob[t] = loss->scale * (all.at_label - all.largest) - logf(all.sum);
    if (loss->entropy) loss->entropy[t] = logf(all.sum) - all.weighted_sum / all.sum;
}
