#include "kernels/reference/reference.h"

static void log_softmax(double *x, int64_t count) {
    double largest = -INFINITY, sum = 0;
    for (int64_t j = 0; j < count; j++) largest = fmax(largest, x[j]);
    for (int64_t j = 0; j < count; j++) sum += exp(x[j] - largest);
    const double log_sum = log(sum);
    for (int64_t j = 0; j < count; j++) x[j] = x[j] - largest - log_sum;
}

/* p log p, which tends to 0 with p. */
static double weighted_log(double log_p) {
    return isinf(log_p) ? 0 : exp(log_p) * log_p;
}

static void score_token(const TokenLoss *l, int64_t t) {
    const int64_t words = l->logits.cols;
    double *log_p = new_doubles(words);
    for (int64_t j = 0; j < words; j++) log_p[j] = get(l->logits, t, j) * l->scale;
    log_softmax(log_p, words);

    double entropy = 0;
    for (int64_t j = 0; j < words; j++) entropy -= weighted_log(log_p[j]);
    l->logprob[t] = (float)log_p[l->labels[t]];
    if (l->entropy) l->entropy[t] = (float)entropy;

    for (int64_t j = 0; l->d_logprob && j < words; j++) {
        const double p = exp(log_p[j]);
        double gradient = l->d_logprob[t] * ((j == l->labels[t] ? 1 : 0) - p);
        if (l->d_entropy) gradient -= l->d_entropy[t] * (weighted_log(log_p[j]) + p * entropy);
        put(l->logits, t, j, gradient * l->scale);
    }
    free(log_p);
}

void reference_token_loss(Launch *launch, const TokenLoss *l) {
    if (launch->measuring) return;
#pragma omp parallel for num_threads(launch->device->threads)
    for (int64_t t = 0; t < l->logits.rows; t++) score_token(l, t);
}
