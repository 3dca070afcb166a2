#include "kernels/reference/reference.h"

static double gate_at(const GatedNorm *n, int64_t t, int64_t j) {
    return reference_activation(n->gate, get(n->z, t, j));
}

/* Multiplies the group that starts at column `first` by its gates. */
static void apply_gate(const GatedNorm *n, int64_t t, int64_t first, double *values) {
    for (int64_t j = 0; j < n->group; j++) values[j] *= gate_at(n, t, first + j);
}

/* From the gate's input and the gradient of its output, writes dz and leaves the gradient of the input. */
static void apply_gate_backward(const GatedNorm *n, int64_t t, int64_t first, const double *input, double *gradient) {
    for (int64_t j = 0; j < n->group; j++) {
        const double slope = reference_activation_slope(n->gate, get(n->z, t, first + j));
        const double dz = gradient[j] * input[j] * slope;
        gradient[j] *= gate_at(n, t, first + j);
        put(n->dz, t, first + j, dz);
    }
}

void reference_gated_norm(Launch *launch, const GatedNorm *n) {
    if (launch->measuring) return;
    double *x = new_doubles(n->group);
    for (int64_t t = 0; t < n->x.rows; t++) {
        for (int64_t first = 0; first < n->x.cols; first += n->group) {
            get_run(x, n->x, t, first, n->group);
            if (n->gate_first) apply_gate(n, t, first, x);
            reference_rms(&n->gain, first % n->gain_count, x, n->group);
            if (!n->gate_first) apply_gate(n, t, first, x);
            put_run(n->y, t, first, n->group, x);
        }
    }
    free(x);
}

void reference_gated_norm_backward(Launch *launch, const GatedNorm *n) {
    if (n->y_again.data) {
        GatedNorm again = *n;
        again.y = n->y_again;
        reference_gated_norm(launch, &again);
    }
    if (launch->measuring) return;
    double *x = new_doubles(3 * n->group), *between = x + n->group, *gradient = between + n->group;
    double *d_gain = new_doubles(n->gain_count);
    for (int64_t t = 0; t < n->x.rows; t++) {
        for (int64_t first = 0; first < n->x.cols; first += n->group) {
            const int64_t first_gain = first % n->gain_count;
            get_run(x, n->x, t, first, n->group);
            get_run(between, n->x, t, first, n->group);
            get_run(gradient, n->dy, t, first, n->group);
            if (n->gate_first) {
                apply_gate(n, t, first, between);
                reference_rms_backward(&n->gain, first_gain, between, gradient, d_gain, n->group);
                apply_gate_backward(n, t, first, x, gradient);
            } else {
                reference_rms(&n->gain, first_gain, between, n->group);
                apply_gate_backward(n, t, first, between, gradient);
                reference_rms_backward(&n->gain, first_gain, x, gradient, d_gain, n->group);
            }
            put_run(n->dx, t, first, n->group, gradient);
        }
    }
    for (int64_t j = 0; j < n->gain_count; j++) add_to_gradient(n->gain.d_weight, j, d_gain[j]);
    free(d_gain);
    free(x);
}
