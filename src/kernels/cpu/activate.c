#include "kernels/cpu/activation.h"
#include "kernels/cpu/cpu.h"

static bool gates_heads(const Activate *op) {
    return op->up.data && op->x.cols < op->up.cols;
}

static Work activate_work(const Activate *op) {
    const int64_t width = op->up.data ? op->up.cols : op->x.cols;
    Work work = work_on_rows(op->x.rows, width);
    work.workspace = gates_heads(op) ? 2 * width : 0;
    return work;
}

/* Row t of x, with a head's gate repeated for each of its columns. */
static const float *gate_row(const Activate *op, int64_t t, float *buffer) {
    const float *x = float_row(op->x, t);
    if (!gates_heads(op)) return x;
    const int64_t run = op->up.cols / op->x.cols;
    for (int64_t head = 0; head < op->x.cols; head++) {
        for (int64_t j = 0; j < run; j += LANES) vec_store_part(buffer + head * run + j, vec_splat(x[head]), run - j);
    }
    return buffer;
}

/* Not inlined, so that `y_again` meets the same instructions. */
__attribute__((noinline)) static void activate_rows(const void *arguments, const Task *task) {
    const Activate *op = arguments;
    const Activation function = op->function;
    const float limit = clamp_or_infinity(op->clamp);
    const int64_t width = op->y.cols;
    for (int64_t t = task->first; t < task->end; t++) {
        const float *x = gate_row(op, t, task->workspace), *up = float_row(op->up, t);
        float *y = float_row(op->y, t);
        for (int64_t j = 0; j < width; j += LANES) {
            const int64_t left = width - j;
            Vec value = vec_activate(function, vec_min(vec_load_part(x + j, left), vec_splat(limit))).value;
            if (up) value *= vec_clamp(vec_load_part(up + j, left), -limit, limit);
            vec_store_part(y + j, value, left);
        }
    }
}

void cpu_activate(Launch *launch, const Activate *op) {
    run_tasks(launch, activate_work(op), activate_rows, op);
}

static void activate_backward_rows(const void *arguments, const Task *task) {
    const Activate *op = arguments;
    const Activation function = op->function;
    const float limit = clamp_or_infinity(op->clamp);
    const int64_t width = op->dy.cols;
    if (op->y_again.data) { /* here, so that the rows come from memory once */
        Activate again = *op;
        again.y = op->y_again;
        activate_rows(&again, task);
    }
    for (int64_t t = task->first; t < task->end; t++) {
        const float *x = gate_row(op, t, task->workspace), *up = float_row(op->up, t), *dy = float_row(op->dy, t);
        float *dx = gates_heads(op) ? task->workspace + width : float_row(op->dx, t), *d_up = float_row(op->d_up, t);
        for (int64_t j = 0; j < width; j += LANES) {
            const int64_t left = width - j;
            const Vec input = vec_load_part(x + j, left);
            const Activated f = vec_activate(function, vec_min(input, vec_splat(limit)));
            Vec gradient = vec_load_part(dy + j, left);
            if (up) {
                const Vec raw = vec_load_part(up + j, left), clamped = vec_clamp(raw, -limit, limit);
                vec_store_part(d_up + j, vec_keep(raw == clamped, gradient * f.value), left);
                gradient *= clamped;
            }
            vec_store_part(dx + j, vec_keep(~(input > limit), gradient * f.slope), left);
        }
        if (!gates_heads(op)) continue;
        const int64_t run = width / op->x.cols;
        for (int64_t head = 0; head < op->x.cols; head++) float_row(op->dx, t)[head] = row_sum(dx + head * run, run);
    }
}

void cpu_activate_backward(Launch *launch, const Activate *op) {
    run_tasks(launch, activate_work(op), activate_backward_rows, op);
}
