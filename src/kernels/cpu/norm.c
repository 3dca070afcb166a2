#include "kernels/cpu/cpu.h"
#include "kernels/cpu/rms.h"

/* Returns `y`, which may be `x`. */
static float *subtract_mean(float *y, const float *x, int64_t count) {
    const float mean = row_sum(x, count) / (float)count;
    for (int64_t j = 0; j < count; j += LANES) vec_store_part(y + j, vec_load_part(x + j, count - j) - mean, count - j);
    return y;
}

/* Returns `sum`, which may be `a` or `b`. */
static float *add_rows(float *sum, const float *a, const float *b, int64_t count) {
    for (int64_t j = 0; j < count; j += LANES) {
        vec_store_part(sum + j, vec_load_part(a + j, count - j) + vec_load_part(b + j, count - j), count - j);
    }
    return sum;
}

static void norm_rows(const void *arguments, const Task *task) {
    const Norm *op = arguments;
    const int64_t width = op->x.cols;
    for (int64_t t = task->first; t < task->end; t++) {
        const float *s = float_row(op->x, t);
        float *y = float_row(op->y, t);
        if (op->delta.data) s = add_rows(float_row(op->sum, t), s, float_row(op->delta, t), width);
        if (op->subtract_mean) s = subtract_mean(y, s, width);
        rms_forward(op->gain, s, y, width);
        if (op->bias) row_add(y, op->bias, 1, width);
    }
}

void cpu_norm(Launch *launch, const Norm *op) {
    run_tasks(launch, work_on_rows(op->x.rows, op->x.cols), norm_rows, op);
}

static void norm_backward_rows(const void *arguments, const Task *task) {
    const Norm *op = arguments;
    const int64_t width = op->x.cols;
    for (int64_t t = task->first; t < task->end; t++) {
        const float *s = float_row(op->x, t), *dy = float_row(op->dy, t);
        float *dx = float_row(op->dx, t);
        float *ds = op->d_sum.data ? task->workspace + whole_vectors(width) : dx;
        if (op->d_bias) row_add(task->sums[1], dy, 1, width);
        if (op->subtract_mean) s = subtract_mean(task->workspace, s, width);
        rms_backward(op->gain, s, dy, ds, task->sums[0], width);
        if (op->subtract_mean) subtract_mean(ds, ds, width);
        if (op->d_sum.data) add_rows(dx, ds, float_row(op->d_sum, t), width);
    }
}

void cpu_norm_backward(Launch *launch, const Norm *op) {
    const Norm again = norm_again(*op);
    if (again.y.data) cpu_norm(launch, &again);
    const int64_t width = op->x.cols;
    Work work = work_on_rows(op->x.rows, width);
    work.workspace = 2 * whole_vectors(width);
    work.sums[0] = (WorkSum){op->gain.d_weight, width};
    work.sums[1] = (WorkSum){op->d_bias, op->d_bias ? width : 0};
    run_tasks(launch, work, norm_backward_rows, op);
}
