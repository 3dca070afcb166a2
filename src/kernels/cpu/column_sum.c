#include "kernels/cpu/cpu.h"

static void sum_rows(const void *arguments, const Task *task) {
    const ColumnSum *op = arguments;
    for (int64_t t = task->first; t < task->end; t++) row_add(task->sums[0], float_row(op->x, t), 1, op->x.cols);
}

void cpu_column_sum(Launch *launch, const ColumnSum *op) {
    Work work = work_on_rows(op->x.rows, op->x.cols);
    work.sums[0] = (WorkSum){op->sums, op->x.cols};
    run_tasks(launch, work, sum_rows, op);
}
