#include "kernels/reference/reference.h"

static void multiply(const Launch *launch, const Matmul *m) {
    const int64_t inner = m->transpose_a ? m->a.rows : m->a.cols;
#pragma omp parallel for collapse(2) num_threads(launch->device->threads)
    for (int64_t i = 0; i < m->c.rows; i++) {
        for (int64_t j = 0; j < m->c.cols; j++) {
            double sum = m->accumulate ? get(m->c, i, j) : 0;
            if (m->bias) sum += m->bias[j];
            for (int64_t k = 0; k < inner; k++) {
                const double a = m->transpose_a ? get(m->a, k, i) : get(m->a, i, k);
                const double b = m->transpose_b ? get(m->b, j, k) : get(m->b, k, j);
                sum += a * b;
            }
            if (m->addend.data) sum = m->product_factor * sum + m->addend_factor * get(m->addend, i, j);
            put(m->c, i, j, sum);
        }
    }
}

void reference_matmul(Launch *launch, const Matmul *m) {
    for (int i = 0; i <= m->further && !launch->measuring; i++) {
        const Matmul one = matmul_in_stack(*m, i);
        multiply(launch, &one);
    }
}

void reference_column_sum(Launch *launch, const ColumnSum *c) {
    if (launch->measuring) return;
    for (int64_t j = 0; j < c->x.cols; j++) {
        double sum = 0;
        for (int64_t t = 0; t < c->x.rows; t++) sum += get(c->x, t, j);
        add_to_gradient(c->sums, j, sum);
    }
}
