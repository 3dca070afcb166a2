#include "kernels/reference/reference.h"

/* sums += a b, for one row of a. It reads b along its rows, since `braid check` runs this on real sizes. */
static void add_products(const Matmul *m, const double *a, int64_t inner, double *sums) {
    for (int64_t j = 0; j < m->c.cols && m->transpose_b; j++) {
        for (int64_t k = 0; k < inner; k++) sums[j] += a[k] * get(m->b, j, k);
    }
    for (int64_t k = 0; k < inner && !m->transpose_b; k++) {
        for (int64_t j = 0; j < m->c.cols; j++) sums[j] += a[k] * get(m->b, k, j);
    }
}

static void multiply(const Launch *launch, const Matmul *m) {
    const int64_t inner = m->transpose_a ? m->a.rows : m->a.cols;
#pragma omp parallel for num_threads(launch->device->threads)
    for (int64_t i = 0; i < m->c.rows; i++) {
        double *a = new_doubles(inner + m->c.cols), *sums = a + inner;
        for (int64_t k = 0; k < inner; k++) a[k] = m->transpose_a ? get(m->a, k, i) : get(m->a, i, k);
        for (int64_t j = 0; j < m->c.cols; j++)
            sums[j] = (m->accumulate ? get(m->c, i, j) : 0) + (m->bias ? m->bias[j] : 0);
        add_products(m, a, inner, sums);
        for (int64_t j = 0; j < m->c.cols && m->addend.data; j++)
            sums[j] = m->product_factor * sums[j] + m->addend_factor * get(m->addend, i, j);
        put_run(m->c, i, 0, m->c.cols, sums);
        free(a);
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
