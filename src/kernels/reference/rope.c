#include "kernels/reference/reference.h"

/* `direction` is 1, or -1 for the adjoint. */
static void turn(const Rope *r, int64_t t, double direction, double *head) {
    const int pairs = r->rotary_dim / 2;
    for (int i = 0; i < pairs; i++) {
        const float *turns = r->turns + (int64_t)r->positions[t] * r->rotary_dim;
        const double cosine = turns[i], sine = direction * turns[pairs + i];
        const int first = r->first + (r->interleaved ? 2 * i : i), second = first + (r->interleaved ? 1 : pairs);
        const double a = head[first], b = head[second];
        head[first] = a * cosine - b * sine;
        head[second] = a * sine + b * cosine;
    }
}

void reference_rope(Launch *launch, const Rope *r) {
    if (launch->measuring) return;
    double *head = new_doubles(r->head_dim);
    for (int64_t t = 0; t < r->x.rows; t++) {
        for (int64_t first = 0; first < r->x.cols; first += r->head_dim) {
            get_run(head, r->x, t, first, r->head_dim);
            if (r->normalise) reference_rms(&r->gain, 0, head, r->head_dim);
            turn(r, t, 1, head);
            put_run(r->y, t, first, r->head_dim, head);
        }
    }
    free(head);
}

void reference_rope_backward(Launch *launch, const Rope *r) {
    if (launch->measuring) return;
    const int64_t width = r->head_dim;
    double *head = new_doubles(3 * width), *gradient = head + width, *d_gain = gradient + width;
    for (int64_t t = 0; t < r->dy.rows; t++) {
        for (int64_t first = 0; first < r->dy.cols; first += width) {
            get_run(gradient, r->dy, t, first, width);
            turn(r, t, -1, gradient);
            if (r->normalise) {
                get_run(head, r->x, t, first, width);
                reference_rms_backward(&r->gain, 0, head, gradient, d_gain, width);
            }
            put_run(r->dx, t, first, width, gradient);
        }
    }
    for (int64_t j = 0; r->normalise && j < width; j++) add_to_gradient(r->gain.d_weight, j, d_gain[j]);
    free(head);
}
