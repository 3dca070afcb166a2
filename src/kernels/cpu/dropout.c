#include "kernels/cpu/cpu.h"

static void dropout_rows(const void *arguments, const Task *task) {
    const Dropout *op = arguments;
    const float rate = op->site.rate, boost = 1 / (1 - rate);
    const int64_t width = op->y.cols;
    for (int64_t t = task->first; t < task->end; t++) {
        const uint64_t key = rate > 0 ? dropout_row_key(&op->site, t, 0) : 0;
        const float *x = float_row(op->x, t);
        float *y = float_row(op->y, t);
        for (int64_t j = 0; j < width; j += LANES) {
            VecMask kept = {0};
#pragma omp simd
            for (int i = 0; i < LANES; i++) kept[i] = -(int32_t)random_keep(key, (uint32_t)j + (uint32_t)i, rate);
            vec_store_part(y + j, vec_keep(kept, boost * vec_load_part(x + j, width - j)), width - j);
        }
    }
}

void cpu_dropout(Launch *launch, const Dropout *op) {
    run_tasks(launch, work_on_rows(op->y.rows, op->y.cols), dropout_rows, op);
}
