#include "kernels/reference/reference.h"

void reference_join_heads(Launch *launch, const JoinHeads *j) {
    if (launch->measuring) return;
    const int64_t head_dim = j->own_dim + j->shared_dim;
    for (int64_t t = 0; t < j->y.rows; t++) {
        for (int64_t column = 0; column < j->y.cols; column++) {
            const int64_t head = column / head_dim, c = column % head_dim;
            const bool own = c < j->own_dim;
            put(j->y, t, column, own ? get(j->own, t, head * j->own_dim + c) : get(j->shared, t, c - j->own_dim));
        }
    }
}

void reference_join_heads_backward(Launch *launch, const JoinHeads *j) {
    if (launch->measuring) return;
    const int64_t head_dim = j->own_dim + j->shared_dim;
    for (int64_t t = 0; t < j->dy.rows; t++) {
        for (int64_t column = 0; column < j->d_own.cols; column++) {
            put(j->d_own, t, column, get(j->dy, t, column / j->own_dim * head_dim + column % j->own_dim));
        }
        for (int64_t c = 0; c < j->shared_dim; c++) {
            double sum = 0;
            for (int64_t head = 0; head < j->heads; head++) sum += get(j->dy, t, head * head_dim + j->own_dim + c);
            put(j->d_shared, t, c, sum);
        }
    }
}
