/* One product for each expert. A task takes a block of places, or for the weight's gradient, a whole expert. */
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/product.h"

enum { BLOCK_PLACES = 256 };

typedef struct Job {
    const GroupedLinear *op;
    Multiplier multiplier;
    int64_t workspace;
} Job;

static Job job_new(const Launch *launch, const GroupedLinear *op, Matrix result) {
    const int64_t depth = op->weight.cols;
    const Multiplier multiplier = multiplier_for(launch->device, result.rows / op->experts, result.cols, depth);
    return (Job){op, multiplier, multiply_alone_floats(multiplier, max_i64(result.rows, max_i64(result.cols, depth)))};
}

static Matrix of_expert(const GroupedLinear *op, Matrix stack, int64_t expert) {
    const int64_t rows = stack.rows / op->experts;
    return matrix_rows(stack, expert * rows, rows);
}

/* Computes y, or in the backward pass dx, for the part of each expert that lies in the task's places. */
static void multiply_places(const void *arguments, const Task *task) {
    const Job *job = arguments;
    const GroupedLinear *op = job->op;
    const bool forward = !op->dy.data;
    for (int e = 0; e < op->experts; e++) {
        const int64_t first = max_i64(op->starts[e], task->first);
        const int64_t count = min_i64(op->starts[e + 1], task->end) - first;
        if (count <= 0) continue;
        const Matrix input = matrix_rows(forward ? op->x : op->dy, first, count);
        const Matrix result = matrix_rows(forward ? op->y : op->dx, first, count);
        const Matmul product = {input, of_expert(op, op->weight, e), result, .transpose_b = forward};
        multiply_alone(job->multiplier, &product, task->workspace);
        for (int64_t i = 0; forward && op->bias && i < count; i++) {
            row_add(float_row(result, i), op->bias + e * result.cols, 1, result.cols);
        }
    }
}

static void add_weight_gradient(const void *arguments, const Task *task) {
    const Job *job = arguments;
    const GroupedLinear *op = job->op;
    const int64_t first = op->starts[task->index], count = op->starts[task->index + 1] - first;
    if (count == 0) return;
    const Matmul product = {matrix_rows(op->dy, first, count), matrix_rows(op->x, first, count),
                            of_expert(op, op->d_weight, task->index), .transpose_a = true, .accumulate = true};
    multiply_alone(job->multiplier, &product, task->workspace);
}

void cpu_grouped_linear(Launch *launch, const GroupedLinear *op) {
    const Job job = job_new(launch, op, op->y);
    run_tasks(launch, (Work){op->y.rows, BLOCK_PLACES, job.workspace}, multiply_places, &job);
}

void cpu_grouped_linear_backward(Launch *launch, const GroupedLinear *op) {
    const Job job = job_new(launch, op, op->dy);
    if (op->dx.data) run_tasks(launch, (Work){op->dy.rows, BLOCK_PLACES, job.workspace}, multiply_places, &job);
    if (op->d_weight.data) run_tasks(launch, (Work){op->experts, 1, job.workspace}, add_weight_gradient, &job);
}
