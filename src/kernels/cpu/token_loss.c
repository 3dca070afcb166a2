/* With z = scale * (logit - the largest logit), a row's exp(z) is formed once and waits in the workspace. */
#include "kernels/cpu/cpu.h"

enum { SUM_RUN = 512 }; /* columns summed in fp32 before the sum moves to a double */

typedef struct Softmax {
    float largest, scale;
    double sum, weighted_sum; /* of exp(z), and of z exp(z) */
} Softmax;

/* The floor keeps z exp(z) at 0 for a logit of minus infinity. */
static inline Vec shifted(const Softmax *softmax, Vec logits) {
    return vec_max((logits - softmax->largest) * softmax->scale, vec_splat(LOWEST_SHIFTED_LOGIT));
}

static Softmax exponentiate(const float *logits, int64_t width, float largest, float scale, float *exponentials) {
    Softmax softmax = {largest, scale};
    for (int64_t first = 0; first < width; first += SUM_RUN) {
        Vec sum = {0}, weighted_sum = {0};
        for (int64_t j = first; j < min_i64(width, first + SUM_RUN); j += LANES) {
            const Vec z = shifted(&softmax, vec_load_part(logits + j, width - j));
            Vec e = vec_exp(z);
            if (width - j < LANES) e = vec_keep(vec_first_lanes(width - j), e);
            vec_store(exponentials + j, e);
            sum += e;
            weighted_sum += e * z;
        }
        softmax.sum += vec_sum(sum);
        softmax.weighted_sum += vec_sum(weighted_sum);
    }
    return softmax;
}

/* d logit = scale * (d_logprob * (is the label - p) - d_entropy * p * (z - the mean of z under p)) */
static void write_gradient(const TokenLoss *op, int64_t t, int64_t label, Softmax softmax, const float *exponentials) {
    const int64_t width = op->logits.cols;
    const float d_logprob = op->scale * op->d_logprob[t], d_entropy = op->d_entropy ? op->scale * op->d_entropy[t] : 0;
    const float mean = (float)(softmax.weighted_sum / softmax.sum), share = (float)(1 / softmax.sum);
    float *logits = float_row(op->logits, t);
    for (int64_t j = 0; j < width; j += LANES) {
        Vec weight = vec_splat(-d_logprob);
        if (d_entropy != 0) weight -= d_entropy * (shifted(&softmax, vec_load_part(logits + j, width - j)) - mean);
        vec_store_part(logits + j, vec_load(exponentials + j) * share * weight, width - j);
    }
    if (label >= 0) logits[label] += d_logprob;
}

static void loss_rows(const void *arguments, const Task *task) {
    const TokenLoss *op = arguments;
    for (int64_t t = task->first; t < task->end; t++) {
        const float *logits = float_row(op->logits, t);
        const int64_t width = op->logits.cols;
        const Softmax softmax = exponentiate(logits, width, row_largest(logits, width), op->scale, task->workspace);
        const double log_sum = log(softmax.sum);
        op->logprob[t] = (float)(((double)logits[op->labels[t]] - softmax.largest) * op->scale - log_sum);
        if (op->entropy) op->entropy[t] = (float)(log_sum - softmax.weighted_sum / softmax.sum);
        if (op->d_logprob) write_gradient(op, t, op->labels[t], softmax, task->workspace);
    }
}

static Work work_on_logits(Matrix logits) {
    Work work = work_on_rows(logits.rows, logits.cols);
    work.workspace = whole_vectors(logits.cols);
    return work;
}

void cpu_token_loss(Launch *launch, const TokenLoss *op) {
    run_tasks(launch, work_on_logits(op->logits), loss_rows, op);
}

static void summarise_rows(const void *arguments, const Task *task) {
    const ShardLoss *op = arguments;
    const Matrix all = op->loss.logits;
    for (int64_t t = task->first; t < task->end; t++) {
        const float *logits = float_row(all, t);
        const Softmax own =
            exponentiate(logits, all.cols, row_largest(logits, all.cols), op->loss.scale, task->workspace);
        const int64_t label = label_column(op, t);
        op->summaries[op->shard * all.rows + t] =
            (LogitSummary){own.largest, (float)own.sum, (float)own.weighted_sum, label < 0 ? 0 : logits[label]};
    }
}

void cpu_shard_summary(Launch *launch, const ShardLoss *op) {
    run_tasks(launch, work_on_logits(op->loss.logits), summarise_rows, op);
}

static void finish_rows(const void *arguments, const Task *task) {
    const ShardLoss *op = arguments;
    const TokenLoss *loss = &op->loss;
    for (int64_t t = task->first; t < task->end; t++) {
        const LogitSummary all = merge_summaries(op, t);
        write_scores(loss, t, all);
        if (!loss->d_logprob) continue;
        exponentiate(float_row(loss->logits, t), loss->logits.cols, all.largest, loss->scale, task->workspace);
        const Softmax softmax = {all.largest, loss->scale, all.sum, all.weighted_sum};
        write_gradient(loss, t, label_column(op, t), softmax, task->workspace);
    }
}

void cpu_shard_loss(Launch *launch, const ShardLoss *op) {
    run_tasks(launch, work_on_logits(op->loss.logits), finish_rows, op);
}
