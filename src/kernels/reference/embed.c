#include "kernels/reference/reference.h"

void reference_embed(Launch *launch, const Embed *e) {
    if (launch->measuring) return;
    for (int64_t t = 0; t < e->y.rows; t++) {
        const int64_t row = embed_row(e, t, e->table.rows);
        for (int64_t j = 0; j < e->y.cols; j++) put(e->y, t, j, row < e->table.rows ? get(e->table, row, j) : 0);
    }
}

void reference_embed_backward(Launch *launch, const Embed *e) {
    if (launch->measuring || !e->d_table.data) return;
    const int64_t rows = e->d_table.rows;
    double *column = new_doubles(rows + 1); /* so that a repeated id is rounded once */
    for (int64_t j = 0; j < e->dy.cols; j++) {
        for (int64_t row = 0; row < rows; row++) column[row] = get(e->d_table, row, j);
        for (int64_t t = 0; t < e->dy.rows; t++) column[embed_row(e, t, rows)] += get(e->dy, t, j);
        for (int64_t row = 0; row < rows; row++) put(e->d_table, row, j, column[row]);
    }
    free(column);
}
