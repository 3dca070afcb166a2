/* Between places and tokens. */
#include "kernels/cpu/cpu.h"

static float weight_of(const SumPairs *op, int64_t pair) {
    return op->weights ? op->weights[pair] : 1;
}

static void sum_tokens(const void *arguments, const Task *task) {
    const SumPairs *op = arguments;
    const int64_t width = op->y.cols;
    for (int64_t t = task->first; t < task->end; t++) {
        float *total = float_row(op->y, t);
        if (op->base.data) {
            row_scale(total, float_row(op->base, t), 1, width);
        } else {
            row_clear(total, width);
        }
        for (int64_t pair = t * op->top_k; pair < (t + 1) * op->top_k; pair++) {
            const int32_t place = op->place_of[pair];
            if (place >= 0) row_add(total, float_row(op->terms, place), weight_of(op, pair), width);
        }
    }
}

static void spread_tokens(const void *arguments, const Task *task) {
    const SumPairs *op = arguments;
    const int64_t width = op->dy.cols;
    for (int64_t pair = task->first * op->top_k; pair < task->end * op->top_k; pair++) {
        const float *dy = float_row(op->dy, pair / op->top_k);
        const int32_t place = op->place_of[pair];
        if (place >= 0) row_scale(float_row(op->d_terms, place), dy, weight_of(op, pair), width);
        if (op->d_weights) op->d_weights[pair] = place >= 0 ? row_dot(dy, float_row(op->terms, place), width) : 0;
    }
}

void cpu_sum_pairs(Launch *launch, const SumPairs *op) {
    run_tasks(launch, work_on_rows(op->y.rows, op->y.cols * op->top_k), sum_tokens, op);
}

void cpu_sum_pairs_backward(Launch *launch, const SumPairs *op) {
    run_tasks(launch, work_on_rows(op->dy.rows, op->dy.cols * op->top_k), spread_tokens, op);
}
