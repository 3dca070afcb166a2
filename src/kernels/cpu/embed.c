#include "kernels/cpu/cpu.h"

enum { OWNERS = 32 };

static void embed_rows(const void *arguments, const Task *task) {
    const Embed *op = arguments;
    for (int64_t t = task->first; t < task->end; t++) {
        const int64_t row = embed_row(op, t, op->table.rows);
        if (row < op->table.rows) {
            floats_from(float_row(op->y, t), matrix_row(op->table, row), op->table.dtype, op->y.cols);
        } else {
            row_clear(float_row(op->y, t), op->y.cols);
        }
    }
}

void cpu_embed(Launch *launch, const Embed *op) {
    run_tasks(launch, work_on_rows(op->y.rows, op->y.cols), embed_rows, op);
}

/* Each row of the table has one owner, which adds its tokens in order. */
static void add_owned_rows(const void *arguments, const Task *task) {
    const Embed *op = arguments;
    for (int64_t t = 0; t < op->dy.rows; t++) {
        const int64_t row = embed_row(op, t, op->d_table.rows);
        if (row == op->d_table.rows || row % OWNERS != task->index) continue;
        row_add(float_row(op->d_table, row), float_row(op->dy, t), 1, op->dy.cols);
    }
}

void cpu_embed_backward(Launch *launch, const Embed *op) {
    if (op->d_table.data) run_tasks(launch, (Work){.items = OWNERS}, add_owned_rows, op);
}
