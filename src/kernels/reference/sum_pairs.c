#include "kernels/reference/reference.h"

static double weight_of(const SumPairs *op, int64_t pair) {
    return op->weights ? op->weights[pair] : 1;
}

void reference_sum_pairs(Launch *launch, const SumPairs *op) {
    for (int64_t t = 0; t < op->y.rows && !launch->measuring; t++) {
        for (int64_t j = 0; j < op->y.cols; j++) {
            double sum = get(op->base, t, j);
            for (int64_t pair = t * op->top_k; pair < (t + 1) * op->top_k; pair++) {
                if (op->place_of[pair] >= 0) sum += weight_of(op, pair) * get(op->terms, op->place_of[pair], j);
            }
            put(op->y, t, j, sum);
        }
    }
}

void reference_sum_pairs_backward(Launch *launch, const SumPairs *op) {
    for (int64_t pair = 0; pair < op->dy.rows * op->top_k && !launch->measuring; pair++) {
        const int64_t t = pair / op->top_k, place = op->place_of[pair];
        double product = 0;
        for (int64_t j = 0; j < op->dy.cols && place >= 0; j++) {
            put(op->d_terms, place, j, weight_of(op, pair) * get(op->dy, t, j));
            product += get(op->dy, t, j) * get(op->terms, place, j);
        }
        if (op->d_weights) op->d_weights[pair] = (float)product;
    }
}
