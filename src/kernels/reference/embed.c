#include "kernels/reference/reference.h"

void reference_embed(Launch *launch, const Embed *e) {
    if (launch->measuring) return;
    for (int64_t t = 0; t < e->y.rows; t++) {
        for (int64_t j = 0; j < e->y.cols; j++) put(e->y, t, j, get(e->table, e->ids[t], j));
    }
}

void reference_embed_backward(Launch *launch, const Embed *e) {
    if (launch->measuring || !e->d_table.data) return;
    double *column = new_doubles(e->d_table.rows); /* so that a repeated id is rounded once */
    for (int64_t j = 0; j < e->dy.cols; j++) {
        for (int64_t t = 0; t < e->dy.rows; t++) column[e->ids[t]] = get(e->d_table, e->ids[t], j);
        for (int64_t t = 0; t < e->dy.rows; t++) column[e->ids[t]] += get(e->dy, t, j);
        for (int64_t t = 0; t < e->dy.rows; t++) put(e->d_table, e->ids[t], j, column[e->ids[t]]);
    }
    free(column);
}
