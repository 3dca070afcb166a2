/* With z = scale * (logit - the largest logit), a row's exp(z) is formed once and waits in the workspace. */
#include "kernels/cpu/cpu.h"

enum { SUM_RUN = 512 }; /* columns summed in fp32 before the sum moves to a double */

typedef struct Softmax {
    float largest, scale;
    double sum, weighted_sum; /* of exp(z), and of z exp(z) */
} Softmax;

/* The floor keeps z exp(z) at 0 for a logit of minus infinity. */
static inline Vec shifted(const Softmax *softmax, Vec logits) {
    return vec_max((logits - softmax->largest) * softmax->scale, vec_splat(-128));
}

static Softmax exponentiate(const float *logits, int64_t width, float scale, float *exponentials) {
    Softmax softmax = {row_largest(logits, width), scale};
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
static void write_gradient(const TokenLoss *op, int64_t t, Softmax softmax, const float *exponentials) {
    const int64_t width = op->logits.cols;
    const float d_logprob = op->scale * op->d_logprob[t], d_entropy = op->d_entropy ? op->scale * op->d_entropy[t] : 0;
    const float mean = (float)(softmax.weighted_sum / softmax.sum), share = (float)(1 / softmax.sum);
    float *logits = float_row(op->logits, t);
    for (int64_t j = 0; j < width; j += LANES) {
        Vec weight = vec_splat(-d_logprob);
        if (d_entropy != 0) weight -= d_entropy * (shifted(&softmax, vec_load_part(logits + j, width - j)) - mean);
        vec_store_part(logits + j, vec_load(exponentials + j) * share * weight, width - j);
    }
    logits[op->labels[t]] += d_logprob;
}

static void loss_rows(const void *arguments, const Task *task) {
    const TokenLoss *op = arguments;
    for (int64_t t = task->first; t < task->end; t++) {
        const float *logits = float_row(op->logits, t);
        const Softmax softmax = exponentiate(logits, op->logits.cols, op->scale, task->workspace);
        const double log_sum = log(softmax.sum);
        op->logprob[t] = (float)(((double)logits[op->labels[t]] - softmax.largest) * op->scale - log_sum);
        if (op->entropy) op->entropy[t] = (float)(log_sum - softmax.weighted_sum / softmax.sum);
        if (op->d_logprob) write_gradient(op, t, softmax, task->workspace);
    }
}

void cpu_token_loss(Launch *launch, const TokenLoss *op) {
    Work work = work_on_rows(op->logits.rows, op->logits.cols);
    work.workspace = whole_vectors(op->logits.cols);
    run_tasks(launch, work, loss_rows, op);
}
