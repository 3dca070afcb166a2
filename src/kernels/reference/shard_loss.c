#include "kernels/reference/reference.h"

void reference_shard_summary(Launch *launch, const ShardLoss *op) {
    if (launch->measuring) return;
    const Matrix logits = op->loss.logits;
    for (int64_t t = 0; t < logits.rows; t++) {
        double largest = -INFINITY, sum = 0, weighted_sum = 0;
        for (int64_t j = 0; j < logits.cols; j++) largest = fmax(largest, get(logits, t, j));
        for (int64_t j = 0; j < logits.cols; j++) {
            const double z = op->loss.scale * (get(logits, t, j) - largest);
            sum += exp(z);
            weighted_sum += isinf(z) ? 0 : z * exp(z);
        }
        const int64_t label = label_column(op, t);
        op->summaries[op->shard * logits.rows + t] = (LogitSummary){(float)largest, (float)sum, (float)weighted_sum,
                                                                    label < 0 ? 0 : (float)get(logits, t, label)};
    }
}

void reference_shard_loss(Launch *launch, const ShardLoss *op) {
    if (launch->measuring) return;
    const TokenLoss *l = &op->loss;
    for (int64_t t = 0; t < l->logits.rows; t++) {
        const LogitSummary all = merge_summaries(op, t);
        write_scores(l, t, all);
        for (int64_t j = 0; l->d_logprob && j < l->logits.cols; j++) {
            const double z = l->scale * (get(l->logits, t, j) - all.largest), p = exp(z) / all.sum;
            double gradient = l->d_logprob[t] * ((j == label_column(op, t) ? 1 : 0) - p);
            if (l->d_entropy && p > 0) gradient -= l->d_entropy[t] * p * (z - (double)all.weighted_sum / all.sum);
            put(l->logits, t, j, gradient * l->scale);
        }
    }
}
