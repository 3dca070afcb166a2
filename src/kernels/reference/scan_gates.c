#include "kernels/reference/reference.h"

enum { SOFTPLUS_THRESHOLD = 20 };

/* One element's gates, and their slopes with respect to x = raw_decay + dt_bias and to a_log. */
typedef struct Gate {
    double step, step_by_x;
    double log_decay, decay_by_x, decay_by_a_log;
} Gate;

static Gate gate_at(const ScanGates *g, int64_t t, int64_t column) {
    const int64_t head = column / (g->raw_decay.cols / g->heads);
    const double x = get(g->raw_decay, t, column) + g->dt_bias[column], a = exp((double)g->a_log[head]);
    Gate gate = {.step = x, .step_by_x = 1};
    if (x <= SOFTPLUS_THRESHOLD) gate = (Gate){.step = log1p(exp(x)), .step_by_x = sigmoid(x)};
    if (gate.step < g->step_min) gate = (Gate){.step = g->step_min};
    if (gate.step > g->step_max) gate = (Gate){.step = g->step_max};

    if (g->lower_bound < 0) {
        gate.log_decay = g->lower_bound * sigmoid(a * x);
        gate.decay_by_x = gate.log_decay * sigmoid(-a * x) * a;
        gate.decay_by_a_log = gate.decay_by_x * x;
    } else {
        gate.log_decay = -a * gate.step;
        gate.decay_by_x = -a * gate.step_by_x;
        gate.decay_by_a_log = gate.log_decay;
    }
    return gate;
}

void reference_scan_gates(Launch *launch, const ScanGates *g) {
    if (launch->measuring) return;
    for (int64_t t = 0; t < g->raw_decay.rows; t++) {
        for (int64_t j = 0; j < g->raw_decay.cols; j++) put(g->log_decay, t, j, gate_at(g, t, j).log_decay);
        for (int head = 0; head < g->heads; head++) {
            put(g->beta, t, head, g->raw_beta.data ? sigmoid(get(g->raw_beta, t, head)) : gate_at(g, t, head).step);
        }
    }
}

static void head_backward(const ScanGates *g, int head) {
    const int64_t tokens = g->raw_decay.rows, channels = g->raw_decay.cols / g->heads;
    double d_a_log = 0;
    for (int64_t j = head * channels; j < (head + 1) * channels; j++) {
        double d_dt_bias = 0;
        for (int64_t t = 0; t < tokens; t++) {
            const Gate gate = gate_at(g, t, j);
            const double d_decay = get(g->d_log_decay, t, j);
            const double d_step = g->raw_beta.data ? 0 : get(g->d_beta, t, head);
            const double dx = d_decay * gate.decay_by_x + d_step * gate.step_by_x;
            put(g->d_raw_decay, t, j, dx);
            d_dt_bias += dx;
            d_a_log += d_decay * gate.decay_by_a_log;
        }
        add_to_gradient(g->d_dt_bias, j, d_dt_bias);
    }
    add_to_gradient(g->d_a_log, head, d_a_log);

    for (int64_t t = 0; g->raw_beta.data && t < tokens; t++) {
        const double slope = reference_activation_slope(ACT_SIGMOID, get(g->raw_beta, t, head));
        put(g->d_raw_beta, t, head, get(g->d_beta, t, head) * slope);
    }
}

void reference_scan_gates_backward(Launch *launch, const ScanGates *g) {
    if (launch->measuring) return;
    for (int head = 0; head < g->heads; head++) head_backward(g, head);
}
