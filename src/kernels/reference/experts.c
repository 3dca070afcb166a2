#include "kernels/reference/reference.h"

/* One pair that was not left out. */
typedef struct Pair {
    int64_t number, token, place;
    int64_t first_w1_row, first_w2_row; /* its expert's */
    double weight;
} Pair;

static Pair pair_numbered(const Experts *x, int64_t number) {
    const int64_t place = x->place_of[number];
    int expert = 0;
    while (x->starts[expert + 1] <= place) expert++;
    return (Pair){
        number, number / x->top_k, place, expert * (x->w1.rows / x->experts), expert * x->w1.cols, x->weights[number]};
}

/* One activation, and its derivatives by the gate (or the only input) and by `up`. */
typedef struct Unit {
    double value, by_gate, by_up;
} Unit;

static Unit unit_of(const Experts *x, const double *hidden, int64_t j) {
    const double limit = x->clamp > 0 ? x->clamp : INFINITY;
    const double raw_up = x->gated ? hidden[x->w2.cols + j] : 1;
    const bool gate_clamped = hidden[j] > limit, up_clamped = x->gated && fabs(raw_up) > limit;
    const double gate = gate_clamped ? limit : hidden[j], up = up_clamped ? copysign(limit, raw_up) : raw_up;
    const double f = reference_activation(x->function, gate);
    return (Unit){f * up, gate_clamped ? 0 : reference_activation_slope(x->function, gate) * up, up_clamped ? 0 : f};
}

static void add_pair(const Experts *x, const Pair *pair, double *y) {
    const int64_t width = x->w1.cols, fused = x->w1.rows / x->experts, inner = x->w2.cols;
    double *hidden = new_doubles(fused + inner), *a = hidden + fused;
    for (int64_t j = 0; j < fused; j++) {
        const int64_t row = pair->first_w1_row + j;
        hidden[j] = x->b1 ? x->b1[row] : 0;
        for (int64_t i = 0; i < width; i++) hidden[j] += get(x->w1, row, i) * get(x->x, pair->token, i);
    }
    if (x->hidden.data) put_run(x->hidden, pair->place, 0, fused, hidden);
    for (int64_t j = 0; j < inner; j++) a[j] = unit_of(x, hidden, j).value;
    for (int64_t i = 0; i < width; i++) {
        const int64_t row = pair->first_w2_row + i;
        double sum = x->b2 ? x->b2[row] : 0;
        for (int64_t j = 0; j < inner; j++) sum += get(x->w2, row, j) * a[j];
        y[i] += pair->weight * sum;
    }
    free(hidden);
}

void reference_experts(Launch *launch, const Experts *x) {
    if (launch->measuring) return;
#pragma omp parallel for num_threads(launch->device->threads)
    for (int64_t t = 0; t < x->x.rows; t++) {
        double *y = new_doubles(x->x.cols);
        get_run(y, x->base, t, 0, x->x.cols);
        for (int64_t number = t * x->top_k; number < (t + 1) * x->top_k; number++) {
            if (x->place_of[number] < 0) continue;
            const Pair pair = pair_numbered(x, number);
            add_pair(x, &pair, y);
        }
        if (x->y.data) put_run(x->y, t, 0, x->x.cols, y);
        free(y);
    }
}

/* The gradients in float64, in the shapes of what they belong to. */
typedef struct Sums {
    double *w1, *w2, *b1, *b2, *x;
} Sums;

static void pair_backward(const Experts *x, const Pair *pair, const Sums *d) {
    const int64_t width = x->w1.cols, fused = x->w1.rows / x->experts, inner = x->w2.cols;
    double *hidden = new_doubles(2 * fused + width), *d_hidden = hidden + fused, *dy = d_hidden + fused;
    get_run(hidden, x->hidden, pair->place, 0, fused);
    get_run(dy, x->dy, pair->token, 0, width);
    double d_weight = 0;
    for (int64_t i = 0; x->b2 && i < width; i++) {
        d_weight += dy[i] * x->b2[pair->first_w2_row + i];
        d->b2[pair->first_w2_row + i] += pair->weight * dy[i];
    }
    for (int64_t j = 0; j < inner; j++) {
        const Unit unit = unit_of(x, hidden, j);
        double u = 0;
        for (int64_t i = 0; i < width; i++) {
            u += get(x->w2, pair->first_w2_row + i, j) * dy[i];
            d->w2[(pair->first_w2_row + i) * inner + j] += dy[i] * pair->weight * unit.value;
        }
        d_weight += u * unit.value;
        d_hidden[j] = pair->weight * u * unit.by_gate;
        if (x->gated) d_hidden[inner + j] = pair->weight * u * unit.by_up;
    }
    x->d_weights[pair->number] = (float)d_weight;
    for (int64_t j = 0; j < fused; j++) {
        const int64_t row = pair->first_w1_row + j;
        d->b1[row] += d_hidden[j];
        for (int64_t i = 0; i < width; i++) {
            d->w1[row * width + i] += d_hidden[j] * get(x->x, pair->token, i);
            d->x[pair->token * width + i] += d_hidden[j] * get(x->w1, row, i);
        }
    }
    free(hidden);
}

static void add_sums(Matrix gradient, const double *sums) {
    for (int64_t r = 0; gradient.data && r < gradient.rows; r++) {
        for (int64_t j = 0; j < gradient.cols; j++) {
            if (sums[r * gradient.cols + j] != 0)
                put(gradient, r, j, get(gradient, r, j) + sums[r * gradient.cols + j]);
        }
    }
}

static void put_sums(Matrix gradient, const double *sums) {
    for (int64_t r = 0; gradient.data && r < gradient.rows; r++) {
        put_run(gradient, r, 0, gradient.cols, sums + r * gradient.cols);
    }
}

void reference_experts_backward(Launch *launch, const Experts *x) {
    if (launch->measuring) return;
    const int64_t tokens = x->x.rows, width = x->x.cols;
    const Sums d = {new_doubles(x->w1.rows * width), new_doubles(x->w2.rows * x->w2.cols), new_doubles(x->w1.rows),
                    new_doubles(x->w2.rows), new_doubles(tokens * width)};
    for (int64_t number = 0; number < tokens * x->top_k; number++) {
        x->d_weights[number] = 0;
        if (x->place_of[number] < 0) continue;
        const Pair pair = pair_numbered(x, number);
        pair_backward(x, &pair, &d);
    }
    (x->overwrite ? put_sums : add_sums)(x->d_w1, d.w1);
    (x->overwrite ? put_sums : add_sums)(x->d_w2, d.w2);
    add_sums(matrix_dense(x->d_b1, 1, x->w1.rows, DTYPE_F32), d.b1);
    add_sums(matrix_dense(x->d_b2, 1, x->w2.rows, DTYPE_F32), d.b2);
    for (int64_t t = 0; t < tokens; t++) put_run(x->dx, t, 0, width, d.x + t * width);
    free(d.w1);
    free(d.w2);
    free(d.b1);
    free(d.b2);
    free(d.x);
}
