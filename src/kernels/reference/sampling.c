#include "kernels/reference/reference.h"

static int descending(const void *left, const void *right) {
    const double a = *(const double *)left, b = *(const double *)right;
    return (a < b) - (a > b);
}

/* Of the tokens whose logits, less the largest, are `lowest` or more. */
static double weight_from(const double *logits, int64_t words, double lowest, double scale) {
    double weight = 0;
    for (int64_t j = 0; j < words; j++) weight += logits[j] >= lowest ? exp(scale * logits[j]) : 0;
    return weight;
}

static double lowest_kept(const double *logits, int64_t words, const Draw *draw) {
    double *sorted = new_doubles(words);
    memcpy(sorted, logits, (size_t)words * sizeof *sorted);
    qsort(sorted, (size_t)words, sizeof *sorted, descending);
    int64_t last = (draw->top_k > 0 ? min_i64(draw->top_k, words) : words) - 1;
    const double wanted = draw->top_p * weight_from(logits, words, sorted[last], draw->scale);
    double sum = 0;
    for (int64_t j = 0; draw->top_p < 1 && j < last; j++) {
        sum += exp(draw->scale * sorted[j]);
        if (sum >= wanted) last = j;
    }
    const double lowest = sorted[last];
    free(sorted);
    return lowest;
}

static int32_t draw_token(const double *logits, int64_t words, const Draw *draw) {
    const bool greedy = draw->scale == 0;
    const double lowest = greedy ? 0 : lowest_kept(logits, words, draw);
    double left = greedy ? 0 : draw->uniform * weight_from(logits, words, lowest, draw->scale);
    int32_t token = 0;
    for (int32_t j = 0; j < words && left >= 0; j++) {
        if (!(logits[j] >= lowest)) continue;
        token = j;
        left -= exp(draw->scale * logits[j]);
    }
    return token;
}

void reference_draw_tokens(Launch *launch, const DrawTokens *op) {
    if (launch->measuring) return;
    const int64_t words = op->logits.cols;
    double *logits = new_doubles(words);
    for (int64_t i = 0; i < op->count; i++) {
        const Draw *draw = &op->draws[i];
        op->tokens[i] = 0;
        op->logprobs[i] = 0;
        if (draw->row < 0) continue;
        get_run(logits, op->logits, draw->row, 0, words);
        double largest = -INFINITY, sum = 0;
        for (int64_t j = 0; j < words; j++) largest = fmax(largest, logits[j]);
        for (int64_t j = 0; j < words; j++) logits[j] -= largest;
        for (int64_t j = 0; j < words; j++) sum += exp(draw->logprob_scale * logits[j]);
        op->tokens[i] = draw_token(logits, words, draw);
        op->logprobs[i] = (float)(draw->logprob_scale * logits[op->tokens[i]] - log(sum));
    }
    free(logits);
}

void reference_copy_slots(Launch *launch, const CopySlots *op) {
    char *cache = op->cache;
    for (int64_t slot = 0; slot < op->slots && !launch->measuring; slot++) {
        if (op->sources[slot] < 0) continue;
        memcpy(cache + slot * op->slot_bytes, cache + op->sources[slot] * op->slot_bytes, (size_t)op->slot_bytes);
    }
}
