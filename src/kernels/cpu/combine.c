#include "kernels/cpu/cpu.h"

enum { RUN = 4096 }; /* columns at a time, so that one very long row is shared out too */

/* Some columns of a row as floats: in place, converted into `buffer`, or NULL for an absent matrix. */
static const float *read_run(Matrix m, int64_t row, float *buffer) {
    if (!m.data || m.dtype == DTYPE_F32) return float_row(m, row);
    floats_from(buffer, matrix_row(m, row), m.dtype, m.cols);
    return buffer;
}

static void combine_runs(const void *arguments, const Task *task) {
    const Combine *op = arguments;
    const int64_t runs = ceil_div(op->y.cols, RUN);
    const float scale = op->scale;
    const bool narrow = op->y.dtype != DTYPE_F32;
    for (int64_t item = task->first; item < task->end; item++) {
        const int64_t row = item / runs, first = item % runs * RUN, count = min_i64(RUN, op->y.cols - first);
        const float *a = read_run(matrix_columns(op->a, first, count), row, task->workspace);
        const float *b = read_run(matrix_columns(op->b, first, count), row, task->workspace + RUN);
        void *output = (char *)matrix_row(op->y, row) + (size_t)first * dtype_size(op->y.dtype);
        float *y = narrow ? task->workspace : output;
        for (int64_t j = 0; j < count; j += LANES) {
            Vec sum = a ? vec_load_part(a + j, count - j) : (Vec){0};
            if (b) sum += vec_load_part(b + j, count - j);
            vec_store_part(y + j, scale * sum, count - j);
        }
        if (narrow) floats_to(output, op->y.dtype, y, count);
    }
}

void cpu_combine(Launch *launch, const Combine *op) {
    Work work = work_on_rows(op->y.rows * ceil_div(op->y.cols, RUN), min_i64(op->y.cols, RUN));
    work.workspace = 2L * RUN;
    run_tasks(launch, work, combine_runs, op);
}
