#include "kernels/reference/reference.h"

static const double gelu_cubic = 0.044715;

static double gelu_tanh(double x) {
    return tanh(sqrt(2 / M_PI) * (x + gelu_cubic * x * x * x));
}

static double normal_cdf(double x) {
    return 0.5 * erfc(-x * M_SQRT1_2);
}

double reference_activation(Activation function, double x) {
    switch (function) {
    case ACT_SILU: return x * sigmoid(x);
    case ACT_SIGMOID: return sigmoid(x);
    case ACT_GELU: return x * normal_cdf(x);
    case ACT_GELU_TANH: return 0.5 * x * (1 + gelu_tanh(x));
    case ACT_SQUARED_RELU: return x < 0 ? 0 : x * x;
    }
    return NAN;
}

double reference_activation_slope(Activation function, double x) {
    switch (function) {
    case ACT_SILU: return sigmoid(x) * (1 + x * sigmoid(-x));
    case ACT_SIGMOID: return sigmoid(x) * sigmoid(-x);
    case ACT_GELU: return normal_cdf(x) + x * exp(-0.5 * x * x) / sqrt(2 * M_PI);
    case ACT_GELU_TANH: {
        const double t = gelu_tanh(x);
        return 0.5 * (1 + t) + 0.5 * x * (1 - t * t) * sqrt(2 / M_PI) * (1 + 3 * gelu_cubic * x * x);
    }
    case ACT_SQUARED_RELU: return x < 0 ? 0 : 2 * x;
    }
    return NAN;
}

static bool exceeds_clamp(const Activate *a, double value) {
    return a->clamp > 0 && value > a->clamp;
}

static double clamped_x(const Activate *a, int64_t t, int64_t j) {
    const double x = get(a->x, t, j);
    return exceeds_clamp(a, x) ? a->clamp : x;
}

static double clamped_up(const Activate *a, int64_t t, int64_t j) {
    if (!a->up.data) return 1;
    const double up = get(a->up, t, j);
    return exceeds_clamp(a, fabs(up)) ? copysign(a->clamp, up) : up;
}

/* How many columns each column of x gates. */
static int64_t gated_run(const Activate *a) {
    return a->up.data ? a->up.cols / a->x.cols : 1;
}

void reference_activate(Launch *launch, const Activate *a) {
    if (launch->measuring) return;
    const int64_t run = gated_run(a);
    for (int64_t t = 0; t < a->x.rows; t++) {
        for (int64_t i = 0; i < a->x.cols; i++) {
            const double gate = reference_activation(a->function, clamped_x(a, t, i));
            for (int64_t j = i * run; j < (i + 1) * run; j++) put(a->y, t, j, gate * clamped_up(a, t, j));
        }
    }
}

void reference_activate_backward(Launch *launch, const Activate *a) {
    if (a->y_again.data) {
        Activate again = *a;
        again.y = a->y_again;
        reference_activate(launch, &again);
    }
    if (launch->measuring) return;
    const int64_t run = gated_run(a);
    for (int64_t t = 0; t < a->x.rows; t++) {
        for (int64_t i = 0; i < a->x.cols; i++) {
            const double x = clamped_x(a, t, i), gate = reference_activation(a->function, x);
            double d_gate = 0;
            for (int64_t j = i * run; j < (i + 1) * run; j++) {
                const double dy = get(a->dy, t, j);
                d_gate += dy * clamped_up(a, t, j);
                if (a->up.data) put(a->d_up, t, j, exceeds_clamp(a, fabs(get(a->up, t, j))) ? 0 : dy * gate);
            }
            const bool clamped = exceeds_clamp(a, get(a->x, t, i));
            put(a->dx, t, i, clamped ? 0 : d_gate * reference_activation_slope(a->function, x));
        }
    }
}
