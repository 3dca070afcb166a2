#include "kernels/cpu/cpu.h"
#include "kernels/cpu/rms.h"

/* Turns one head in place, forwards (direction 1) or back (-1). */
static inline void turn_head(const Rope *op, int64_t t, float *head, float direction) {
    const int64_t pairs = op->rotary_dim / 2;
    if (pairs == 0) return;
    const float *cosines = op->turns + (int64_t)op->positions[t] * op->rotary_dim, *sines = cosines + pairs;
    float *x = head + op->first;
    if (op->interleaved) {
        for (int64_t i = 0; i < pairs; i++) {
            const float a = x[2 * i], b = x[2 * i + 1], sine = direction * sines[i];
            x[2 * i] = a * cosines[i] - b * sine;
            x[2 * i + 1] = a * sine + b * cosines[i];
        }
        return;
    }
    for (int64_t i = 0; i < pairs; i += LANES) {
        const int64_t left = pairs - i;
        const Vec a = vec_load_part(x + i, left), b = vec_load_part(x + pairs + i, left);
        const Vec cosine = vec_load_part(cosines + i, left), sine = direction * vec_load_part(sines + i, left);
        vec_store_part(x + i, a * cosine - b * sine, left);
        vec_store_part(x + pairs + i, a * sine + b * cosine, left);
    }
}

static void rope_rows(const void *arguments, const Task *task) {
    const Rope *op = arguments;
    for (int64_t t = task->first; t < task->end; t++) {
        const float *x = float_row(op->x, t);
        float *y = float_row(op->y, t);
        if (!op->normalise) memmove(y, x, (size_t)op->y.cols * sizeof(float));
        for (int64_t j = 0; j < op->y.cols; j += op->head_dim) {
            if (op->normalise) rms_forward(op->gain, x + j, y + j, op->head_dim);
            turn_head(op, t, y + j, 1);
        }
    }
}

void cpu_rope(Launch *launch, const Rope *op) {
    run_tasks(launch, work_on_rows(op->y.rows, op->y.cols), rope_rows, op);
}

static void rope_backward_rows(const void *arguments, const Task *task) {
    const Rope *op = arguments;
    for (int64_t t = task->first; t < task->end; t++) {
        float *dx = float_row(op->dx, t);
        memmove(dx, float_row(op->dy, t), (size_t)op->dx.cols * sizeof(float));
        for (int64_t j = 0; j < op->dx.cols; j += op->head_dim) {
            turn_head(op, t, dx + j, -1);
            if (!op->normalise) continue;
            rms_backward(op->gain, float_row(op->x, t) + j, dx + j, dx + j, task->sums[0], op->head_dim);
        }
    }
}

void cpu_rope_backward(Launch *launch, const Rope *op) {
    Work work = work_on_rows(op->dx.rows, op->dx.cols);
    if (op->normalise) work.sums[0] = (WorkSum){op->gain.d_weight, op->head_dim};
    run_tasks(launch, work, rope_backward_rows, op);
}
