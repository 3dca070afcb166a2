#include "kernels/reference/reference.h"

static double gain_at(const Gain *gain, int64_t j) {
    if (!gain->weight) return 1;
    return gain->zero_centred ? 1.0 + gain->weight[j] : gain->weight[j];
}

static double inverse_rms(const Gain *gain, const double *x, int64_t count) {
    return 1 / sqrt(dot(x, x, count) / (double)count + gain->eps);
}

void reference_rms(const Gain *gain, int64_t first_gain, double *x, int64_t count) {
    const double inverse = inverse_rms(gain, x, count);
    for (int64_t j = 0; j < count; j++) x[j] *= inverse * gain_at(gain, first_gain + j);
}

void reference_rms_backward(const Gain *gain, int64_t first_gain, const double *x, double *gradient, double *d_gain,
                            int64_t count) {
    const double inverse = inverse_rms(gain, x, count);
    for (int64_t j = 0; j < count; j++) {
        d_gain[first_gain + j] += gradient[j] * x[j] * inverse;
        gradient[j] *= gain_at(gain, first_gain + j);
    }
    const double along_x = dot(gradient, x, count) * inverse * inverse / (double)count;
    for (int64_t j = 0; j < count; j++) gradient[j] = inverse * (gradient[j] - along_x * x[j]);
}

/* Its own adjoint. */
static void subtract_mean(double *x, int64_t count) {
    double sum = 0;
    for (int64_t j = 0; j < count; j++) sum += x[j];
    for (int64_t j = 0; j < count; j++) x[j] -= sum / (double)count;
}

void reference_norm(Launch *launch, const Norm *n) {
    if (launch->measuring) return;
    const int64_t width = n->x.cols;
    double *s = new_doubles(width);
    for (int64_t t = 0; t < n->x.rows; t++) {
        for (int64_t j = 0; n->delta.data && j < width; j++) put(n->sum, t, j, get(n->x, t, j) + get(n->delta, t, j));
        get_run(s, n->delta.data ? n->sum : n->x, t, 0, width);
        if (n->subtract_mean) subtract_mean(s, width);
        reference_rms(&n->gain, 0, s, width);
        for (int64_t j = 0; j < width; j++) put(n->y, t, j, s[j] + (n->bias ? n->bias[j] : 0));
    }
    free(s);
}

void reference_norm_backward(Launch *launch, const Norm *n) {
    const Norm again = norm_again(*n);
    if (again.y.data) reference_norm(launch, &again);
    if (launch->measuring) return;
    const int64_t width = n->x.cols;
    reference_column_sum(launch, &(ColumnSum){n->dy, n->d_bias});
    double *s = new_doubles(3 * width), *gradient = s + width, *d_gain = gradient + width;
    for (int64_t t = 0; t < n->x.rows; t++) {
        get_run(s, n->x, t, 0, width);
        get_run(gradient, n->dy, t, 0, width);
        if (n->subtract_mean) subtract_mean(s, width);
        reference_rms_backward(&n->gain, 0, s, gradient, d_gain, width);
        if (n->subtract_mean) subtract_mean(gradient, width);
        for (int64_t j = 0; j < width; j++) put(n->dx, t, j, gradient[j] + get(n->d_sum, t, j));
    }
    for (int64_t j = 0; j < width; j++) add_to_gradient(n->gain.d_weight, j, d_gain[j]);
    free(s);
}
