/* A row goes through each stage whole, so that the exponentials of its groups overlap. */
#include "kernels/cpu/activation.h"
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/rms.h"

static inline Activated gate_of(Activation gate, Vec z) {
    return gate == ACT_SILU ? vec_silu(z) : vec_logistic(z);
}

static Gain group_gain(const GatedNorm *op, int64_t column) {
    Gain gain = op->gain;
    if (gain.weight && op->gain_count > op->group) gain.weight += column;
    return gain;
}

static void normalise_groups(const GatedNorm *op, const float *x, float *y) {
    for (int64_t j = 0; j < op->x.cols; j += op->group) rms_forward(group_gain(op, j), x + j, y + j, op->group);
}

static void normalise_groups_backward(const GatedNorm *op, const float *x, const float *dy, float *dx, float *d_gain) {
    for (int64_t j = 0; j < op->x.cols; j += op->group) {
        rms_backward(group_gain(op, j), x + j, dy + j, dx + j, d_gain + (op->gain_count > op->group ? j : 0),
                     op->group);
    }
}

/* y = x * f(z) */
static void apply_gate(const GatedNorm *op, int64_t t, const float *x, float *y) {
    const int64_t width = op->x.cols;
    const Activation gate = op->gate;
    const float *z = float_row(op->z, t);
    for (int64_t j = 0; j < width; j += LANES) {
        const int64_t left = width - j;
        vec_store_part(y + j, vec_load_part(x + j, left) * gate_of(gate, vec_load_part(z + j, left)).value, left);
    }
}

static void apply_gate_backward(const GatedNorm *op, int64_t t, const float *x, const float *dy, float *dx) {
    const int64_t width = op->x.cols;
    const Activation gate = op->gate;
    const float *z = float_row(op->z, t);
    float *dz = float_row(op->dz, t);
    for (int64_t j = 0; j < width; j += LANES) {
        const int64_t left = width - j;
        const Activated f = gate_of(gate, vec_load_part(z + j, left));
        const Vec gradient = vec_load_part(dy + j, left);
        vec_store_part(dz + j, gradient * vec_load_part(x + j, left) * f.slope, left);
        vec_store_part(dx + j, gradient * f.value, left);
    }
}

static void gated_norm_rows(const void *arguments, const Task *task) {
    const GatedNorm *op = arguments;
    float *between = task->workspace;
    for (int64_t t = task->first; t < task->end; t++) {
        if (op->gate_first) {
            apply_gate(op, t, float_row(op->x, t), between);
            normalise_groups(op, between, float_row(op->y, t));
        } else {
            normalise_groups(op, float_row(op->x, t), between);
            apply_gate(op, t, between, float_row(op->y, t));
        }
    }
}

void cpu_gated_norm(Launch *launch, const GatedNorm *op) {
    Work work = work_on_rows(op->x.rows, op->x.cols);
    work.workspace = op->x.cols;
    run_tasks(launch, work, gated_norm_rows, op);
}

static void gated_norm_backward_rows(const void *arguments, const Task *task) {
    const GatedNorm *op = arguments;
    float *between = task->workspace, *d_between = between + whole_vectors(op->x.cols);
    for (int64_t t = task->first; t < task->end; t++) {
        const float *x = float_row(op->x, t), *dy = float_row(op->dy, t);
        if (op->gate_first) {
            apply_gate(op, t, x, between);
            normalise_groups_backward(op, between, dy, d_between, task->sums[0]);
            apply_gate_backward(op, t, x, d_between, float_row(op->dx, t));
        } else {
            normalise_groups(op, x, between);
            apply_gate_backward(op, t, between, dy, d_between);
            normalise_groups_backward(op, x, d_between, float_row(op->dx, t), task->sums[0]);
        }
    }
}

void cpu_gated_norm_backward(Launch *launch, const GatedNorm *op) {
    if (op->y_again.data) {
        GatedNorm again = *op;
        again.y = op->y_again;
        cpu_gated_norm(launch, &again);
    }
    Work work = work_on_rows(op->x.rows, op->x.cols);
    work.workspace = 2 * whole_vectors(op->x.cols);
    work.sums[0] = (WorkSum){op->gain.d_weight, max_i64(op->gain_count, op->group)};
    run_tasks(launch, work, gated_norm_backward_rows, op);
}
