#include "kernels/reference/reference.h"

void reference_grouped_linear(Launch *launch, const GroupedLinear *op) {
    const int64_t outputs = op->y.cols;
    for (int e = 0; e < op->experts && !launch->measuring; e++) {
        for (int64_t i = op->starts[e]; i < op->starts[e + 1]; i++) {
            for (int64_t j = 0; j < outputs; j++) {
                const int64_t row = e * outputs + j;
                double sum = op->bias ? op->bias[row] : 0;
                for (int64_t k = 0; k < op->x.cols; k++) sum += get(op->weight, row, k) * get(op->x, i, k);
                put(op->y, i, j, sum);
            }
        }
    }
}

void reference_grouped_linear_backward(Launch *launch, const GroupedLinear *op) {
    const int64_t outputs = op->dy.cols;
    for (int e = 0; e < op->experts && !launch->measuring; e++) {
        const int64_t first = op->starts[e], end = op->starts[e + 1];
        for (int64_t k = 0; k < op->weight.cols; k++) {
            for (int64_t i = first; i < end && op->dx.data; i++) {
                double sum = 0;
                for (int64_t j = 0; j < outputs; j++) sum += get(op->dy, i, j) * get(op->weight, e * outputs + j, k);
                put(op->dx, i, k, sum);
            }
            for (int64_t j = 0; j < outputs && op->d_weight.data; j++) {
                double sum = get(op->d_weight, e * outputs + j, k);
                for (int64_t i = first; i < end; i++) sum += get(op->dy, i, j) * get(op->x, i, k);
                put(op->d_weight, e * outputs + j, k, sum);
            }
        }
    }
}
