#include "kernels/reference/reference.h"

static int64_t part_of(const StreamWeights *op, int64_t column) {
    return min_i64(column / op->streams, 2);
}

static double scaled_logit(const StreamWeights *op, int64_t t, int64_t column) {
    return get(op->logits, t, column) * op->scale[part_of(op, column)] + op->base[column];
}

/* Element i of a line of a c x c matrix. Steps 1, 3, 5 ... divide columns, and steps 2, 4 ... rows. */
static int64_t element(int64_t c, int step, int64_t line, int64_t i) {
    return step % 2 == 1 ? i * c + line : line * c + i;
}

static double line_divisor(const StreamWeights *op, const double *m, int step, int64_t line) {
    double sum = op->eps;
    for (int64_t i = 0; i < op->streams; i++) sum += m[element(op->streams, step, line, i)];
    return sum;
}

/* The 2 * iterations matrices that M passes through, end to end. The caller frees them. */
static double *sinkhorn_stages(const StreamWeights *op, int64_t t) {
    const int64_t c = op->streams;
    double *stages = new_doubles(2 * c * c * op->iterations);
    for (int64_t k = 0; k < c * c; k++) {
        double sum = 0;
        for (int64_t j = k - k % c; j < k - k % c + c; j++) {
            sum += exp(scaled_logit(op, t, 2 * c + j) - scaled_logit(op, t, 2 * c + k));
        }
        stages[k] = 1 / sum + op->eps;
    }
    for (int step = 1; step < 2 * op->iterations; step++) {
        double *after = stages + step * c * c, *before = after - c * c;
        for (int64_t k = 0; k < c * c; k++) {
            const int64_t at = element(c, step, k / c, k % c);
            after[at] = before[at] / line_divisor(op, before, step, k / c);
        }
    }
    return stages;
}

void reference_stream_weights(Launch *launch, const StreamWeights *op) {
    if (launch->measuring) return;
    const int64_t c = op->streams;
    for (int64_t t = 0; t < op->logits.rows; t++) {
        for (int64_t j = 0; j < c; j++) put(op->weights, t, j, sigmoid(scaled_logit(op, t, j)) + op->eps);
        if (op->logits.cols == c) continue;
        for (int64_t j = c; j < 2 * c; j++) put(op->weights, t, j, 2 * sigmoid(scaled_logit(op, t, j)));
        double *stages = sinkhorn_stages(op, t);
        put_run(op->weights, t, 2 * c, c * c, stages + (2 * op->iterations - 1) * c * c);
        free(stages);
    }
}

/* Replaces `d`, the gradient of M, by that of the scaled R. */
static void matrix_adjoint(const StreamWeights *op, int64_t t, double *d) {
    const int64_t c = op->streams;
    double *stages = sinkhorn_stages(op, t);
    for (int step = 2 * op->iterations - 1; step > 0; step--) {
        const double *after = stages + step * c * c;
        for (int64_t line = 0; line < c; line++) {
            const double divisor = line_divisor(op, after - c * c, step, line);
            double along = 0;
            for (int64_t i = 0; i < c; i++) along += d[element(c, step, line, i)] * after[element(c, step, line, i)];
            for (int64_t i = 0; i < c; i++) {
                d[element(c, step, line, i)] = (d[element(c, step, line, i)] - along) / divisor;
            }
        }
    }
    for (int64_t k = 0; k < c * c; k++) stages[k] -= op->eps;
    for (int64_t row = 0; row < c * c; row += c) {
        const double along = dot(d + row, stages + row, c);
        for (int64_t k = row; k < row + c; k++) d[k] = stages[k] * (d[k] - along);
    }
    free(stages);
}

void reference_stream_weights_backward(Launch *launch, const StreamWeights *op) {
    if (launch->measuring) return;
    const int64_t c = op->streams, count = op->logits.cols;
    double *d = new_doubles(2 * count), *d_base = d + count, d_scale[3] = {0};
    for (int64_t t = 0; t < op->logits.rows; t++) {
        get_run(d, op->d_weights, t, 0, count);
        if (count > c) matrix_adjoint(op, t, d + 2 * c);
        for (int64_t j = 0; j < count; j++) {
            const double s = sigmoid(scaled_logit(op, t, j));
            if (j < 2 * c) d[j] *= (j < c ? 1 : 2) * s * (1 - s);
            d_base[j] += d[j];
            d_scale[part_of(op, j)] += d[j] * get(op->logits, t, j);
            put(op->d_logits, t, j, d[j] * op->scale[part_of(op, j)]);
        }
    }
    for (int64_t j = 0; j < count; j++) add_to_gradient(op->d_base, j, d_base[j]);
    for (int64_t part = 0; part <= part_of(op, count - 1); part++) add_to_gradient(op->d_scale, part, d_scale[part]);
    free(d);
}

/* The delta counts as one more input stream, the last. */
static double coefficient(const MixStreams *op, int64_t t, int64_t i, int64_t j) {
    if (i < op->inputs) return get(op->mix, t, i * op->outputs + j);
    return op->spread.data ? get(op->spread, t, j) : 1;
}

static double input(const MixStreams *op, int64_t t, int64_t i, int64_t channel) {
    return i < op->inputs ? get(op->x, t, i * op->width + channel) : get(op->delta, t, channel);
}

void reference_mix_streams(Launch *launch, const MixStreams *op) {
    if (launch->measuring) return;
    for (int64_t t = 0; t < op->y.rows; t++) {
        for (int64_t k = 0; k < op->y.cols; k++) {
            double sum = 0;
            for (int64_t i = 0; i <= op->inputs; i++) {
                sum += coefficient(op, t, i, k / op->width) * input(op, t, i, k % op->width);
            }
            put(op->y, t, k, sum);
        }
    }
}

static void input_adjoint(const MixStreams *op, int64_t t, int64_t i) {
    const bool is_delta = i == op->inputs;
    const Matrix d_input = is_delta ? op->d_delta : op->dx, d_coefficients = is_delta ? op->d_spread : op->d_mix;
    const int64_t stream = is_delta ? 0 : i;
    for (int64_t k = 0; d_input.data && k < op->width; k++) {
        double sum = 0;
        for (int64_t j = 0; j < op->outputs; j++) sum += coefficient(op, t, i, j) * get(op->dy, t, j * op->width + k);
        put(d_input, t, stream * op->width + k, sum);
    }
    for (int64_t j = 0; d_coefficients.data && j < op->outputs; j++) {
        double sum = 0;
        for (int64_t k = 0; k < op->width; k++) sum += input(op, t, i, k) * get(op->dy, t, j * op->width + k);
        put(d_coefficients, t, stream * op->outputs + j, sum);
    }
}

void reference_mix_streams_backward(Launch *launch, const MixStreams *op) {
    if (launch->measuring) return;
    for (int64_t t = 0; t < op->dy.rows; t++) {
        for (int64_t i = 0; i <= op->inputs; i++) input_adjoint(op, t, i);
    }
}
