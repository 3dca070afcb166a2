#include "kernels/cpu/activation.h"
#include "kernels/cpu/cpu.h"

enum { COST_PER_COLUMN = 8 }; /* beside a column of a plain element-wise kernel */

/* Fills `rates` with exp(a_log) of each column's head. */
static void column_rates(const ScanGates *op, float *rates) {
    const int64_t run = op->raw_decay.cols / op->heads;
    for (int64_t head = 0; head < op->heads; head++) {
        const float rate = expf(op->a_log[head]);
        for (int64_t j = 0; j < run; j++) rates[head * run + j] = rate;
    }
}

/* The clamped softplus. */
static inline Activated step_size(const ScanGates *op, Vec x) {
    const VecMask linear = x > 20.0F;
    const Vec e = vec_exp(x), softplus = vec_select(linear, x, vec_log1p(e));
    const VecMask clamped = (softplus < op->step_min) | (softplus > op->step_max);
    return (Activated){vec_clamp(softplus, op->step_min, op->step_max),
                       vec_keep(~clamped, vec_select(linear, vec_splat(1), e / (1.0F + e)))};
}

static inline Vec biased_decay(const ScanGates *op, int64_t t, int64_t j) {
    const int64_t left = op->raw_decay.cols - j;
    return vec_load_part(float_row(op->raw_decay, t) + j, left) + vec_load_part(op->dt_bias + j, left);
}

static bool needs_step(const ScanGates *op) {
    return op->lower_bound >= 0 || !op->raw_beta.data;
}

static void gates_rows(const void *arguments, const Task *task) {
    const ScanGates *op = arguments;
    const int64_t width = op->raw_decay.cols;
    column_rates(op, task->workspace);
    for (int64_t t = task->first; t < task->end; t++) {
        float *beta = float_row(op->beta, t);
        for (int64_t j = 0; j < width; j += LANES) {
            const Vec x = biased_decay(op, t, j), rate = vec_load_part(task->workspace + j, width - j);
            const Vec step = needs_step(op) ? step_size(op, x).value : x;
            const Vec log_decay = op->lower_bound < 0 ? op->lower_bound * vec_sigmoid(rate * x) : -rate * step;
            vec_store_part(float_row(op->log_decay, t) + j, log_decay, width - j);
            if (!op->raw_beta.data) vec_store_part(beta + j, step, width - j);
        }
        for (int64_t j = 0; op->raw_beta.data && j < op->heads; j += LANES) {
            const int64_t left = op->heads - j;
            vec_store_part(beta + j, vec_sigmoid(vec_load_part(float_row(op->raw_beta, t) + j, left)), left);
        }
    }
}

void cpu_scan_gates(Launch *launch, const ScanGates *op) {
    Work work = work_on_rows(op->raw_decay.rows, COST_PER_COLUMN * whole_vectors(op->raw_decay.cols));
    work.workspace = op->raw_decay.cols;
    run_tasks(launch, work, gates_rows, op);
}

/* Adds to each column's share of the gradients of a_log and dt_bias. */
static void decay_backward(const ScanGates *op, int64_t t, const float *rates, float *d_a_log, float *d_dt_bias) {
    const int64_t width = op->raw_decay.cols;
    for (int64_t j = 0; j < width; j += LANES) {
        const int64_t left = width - j;
        const Vec x = biased_decay(op, t, j), rate = vec_load_part(rates + j, left);
        const Vec d_scaled = rate * vec_load_part(float_row(op->d_log_decay, t) + j, left);
        const Activated step = needs_step(op) ? step_size(op, x) : (Activated){{0}};
        Vec dx;
        if (op->lower_bound < 0) {
            dx = d_scaled * op->lower_bound * vec_logistic(rate * x).slope;
            vec_add_to_part(d_a_log + j, dx * x, left);
        } else {
            dx = -d_scaled * step.slope;
            vec_add_to_part(d_a_log + j, -d_scaled * step.value, left);
        }
        if (!op->raw_beta.data) dx += step.slope * vec_load_part(float_row(op->d_beta, t) + j, left);
        vec_store_part(float_row(op->d_raw_decay, t) + j, dx, left);
        vec_add_to_part(d_dt_bias + j, dx, left);
    }
}

static void gates_backward_rows(const void *arguments, const Task *task) {
    const ScanGates *op = arguments;
    const int64_t width = op->raw_decay.cols, run = width / op->heads;
    float *rates = task->workspace, *d_a_log = rates + whole_vectors(width);
    column_rates(op, rates);
    row_clear(d_a_log, width);
    for (int64_t t = task->first; t < task->end; t++) {
        decay_backward(op, t, rates, d_a_log, task->sums[1]);
        for (int64_t j = 0; op->raw_beta.data && j < op->heads; j += LANES) {
            const int64_t left = op->heads - j;
            const Vec slope = vec_logistic(vec_load_part(float_row(op->raw_beta, t) + j, left)).slope;
            vec_store_part(float_row(op->d_raw_beta, t) + j, slope * vec_load_part(float_row(op->d_beta, t) + j, left),
                           left);
        }
    }
    for (int64_t head = 0; head < op->heads; head++) task->sums[0][head] = row_sum(d_a_log + head * run, run);
}

void cpu_scan_gates_backward(Launch *launch, const ScanGates *op) {
    const int64_t width = op->raw_decay.cols;
    Work work = work_on_rows(op->raw_decay.rows, COST_PER_COLUMN * whole_vectors(width));
    work.workspace = 2 * whole_vectors(width);
    work.sums[0] = (WorkSum){op->d_a_log, op->heads};
    work.sums[1] = (WorkSum){op->d_dt_bias, width};
    run_tasks(launch, work, gates_backward_rows, op);
}
