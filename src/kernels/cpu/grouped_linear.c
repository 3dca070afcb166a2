/* One product for each expert. A task takes a block of places, or for the weight's gradient, a whole expert. */
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/product.h"

enum { BLOCK_PLACES = 256 };

typedef struct Job {
    const GroupedLinear *op;
    bool forward;
    Multiplier multiplier;
    int64_t workspace;
} Job;

static Job job_new(const Launch *launch, const GroupedLinear *op, bool forward) {
    const Matrix outputs = forward ? op->y : op->dy;
    const int64_t depth = op->weight.cols, longest = max_i64(outputs.rows, max_i64(outputs.cols, depth));
    const Multiplier multiplier = multiplier_for(launch->device, outputs.rows / op->experts, outputs.cols, depth);
    return (Job){op, forward, multiplier, multiply_alone_floats(multiplier, longest)};
}

/* Computes y, or in the backward pass dx, for the part of each expert that lies in the task's places. */
static void multiply_places(const void *arguments, const Task *task) {
    const Job *job = arguments;
    const GroupedLinear *op = job->op;
    const bool forward = job->forward;
    for (int e = 0; e < op->experts; e++) {
        const int64_t first = max_i64(op->starts[e], task->first);
        const int64_t count = min_i64(op->starts[e + 1], task->end) - first;
        if (count <= 0) continue;
        const Matrix input = matrix_rows(forward ? op->x : op->dy, first, count);
        const Matrix result = matrix_rows(forward ? op->y : op->dx, first, count);
        const Matmul product = {input, matrix_in_stack(op->weight, op->experts, e), result, .transpose_b = forward};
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
                            matrix_in_stack(op->d_weight, op->experts, task->index), .transpose_a = true,
                            .accumulate = true};
    multiply_alone(job->multiplier, &product, task->workspace);
}

void cpu_grouped_linear(Launch *launch, const GroupedLinear *op) {
    const Job job = job_new(launch, op, true);
    run_tasks(launch, (Work){op->y.rows, BLOCK_PLACES, job.workspace}, multiply_places, &job);
}

void cpu_grouped_linear_backward(Launch *launch, const GroupedLinear *op) {
    const Job job = job_new(launch, op, false);
    if (op->dx.data) run_tasks(launch, (Work){op->dy.rows, BLOCK_PLACES, job.workspace}, multiply_places, &job);
    if (op->d_weight.data) run_tasks(launch, (Work){op->experts, 1, job.workspace}, add_weight_gradient, &job);
}
