#include "kernels/reference/reference.h"

void reference_combine(Launch *launch, const Combine *c) {
    if (launch->measuring) return;
    for (int64_t t = 0; t < c->y.rows; t++) {
        for (int64_t j = 0; j < c->y.cols; j++) put(c->y, t, j, c->scale * (get(c->a, t, j) + get(c->b, t, j)));
    }
}
