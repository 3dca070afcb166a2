#include "kernels/cpu/cpu.h"

static void join_rows(const void *arguments, const Task *task) {
    const JoinHeads *op = arguments;
    for (int64_t t = task->first; t < task->end; t++) {
        for (int64_t head = 0; head < op->heads; head++) {
            float *y = float_row(op->y, t) + head * (op->own_dim + op->shared_dim);
            row_copy(y, float_row(op->own, t) + head * op->own_dim, op->own_dim);
            row_copy(y + op->own_dim, float_row(op->shared, t), op->shared_dim);
        }
    }
}

void cpu_join_heads(Launch *launch, const JoinHeads *op) {
    run_tasks(launch, work_on_rows(op->y.rows, op->y.cols), join_rows, op);
}

static void join_backward_rows(const void *arguments, const Task *task) {
    const JoinHeads *op = arguments;
    for (int64_t t = task->first; t < task->end; t++) {
        float *d_shared = float_row(op->d_shared, t);
        row_clear(d_shared, op->shared_dim);
        for (int64_t head = 0; head < op->heads; head++) {
            const float *dy = float_row(op->dy, t) + head * (op->own_dim + op->shared_dim);
            row_copy(float_row(op->d_own, t) + head * op->own_dim, dy, op->own_dim);
            row_add(d_shared, dy + op->own_dim, 1, op->shared_dim);
        }
    }
}

void cpu_join_heads_backward(Launch *launch, const JoinHeads *op) {
    run_tasks(launch, work_on_rows(op->dy.rows, op->dy.cols), join_backward_rows, op);
}
