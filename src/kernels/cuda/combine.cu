/* y = scale * (a + b), in any mixture of types. */
#include "kernels/cuda/table.cuh"
#include "kernels/cuda/walk.cuh"
#include "kernels/operands/dense.h"

static __global__ void __launch_bounds__(WALK_THREADS) combine_kernel(Combine op) {
    for (Place at = first_place(op.y.cols); at.row < op.y.rows; at.row += row_step()) {
        Floats sum = {};
        if (op.a.data) sum = load_any(op.a, at);
        if (op.b.data) sum = sum + load_any(op.b, at);
        store_any(op.y, at, sum * op.scale);
    }
}

void cuda_combine(Launch *launch, const Combine *op) {
    const Walk walk = walk_once(op->y.rows, op->y.cols);
    launch_kernel(launch, combine_kernel, walk.grid, walk.block, 0, *op);
}
