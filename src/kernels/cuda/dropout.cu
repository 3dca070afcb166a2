/* The mask is a function of the token and the column, so it is never stored. */
#include "kernels/cuda/table.cuh"
#include "kernels/cuda/walk.cuh"
#include "kernels/operands/dense.h"

template <typename T>
static __global__ void __launch_bounds__(WALK_THREADS) dropout_kernel(Dropout op, float factor) {
    for (Place at = first_place(op.x.cols); at.row < op.x.rows; at.row += row_step()) {
        const Pack<T> pack = load_pack<T>(op.x, at);
        const uint64_t key = op.site.rate > 0.0F ? dropout_row_key(&op.site, at.row, 0) : 0;
        const Floats x = unpack(pack);
        const Floats y = make_floats(
            [&](int i) { return random_keep(key, (uint32_t)at.column + i, op.site.rate) ? x[i] * factor : 0.0F; });
        store_floats<T>(op.y, at, y);
    }
}

void cuda_dropout(Launch *launch, const Dropout *op) {
    const Walk walk = walk_once(op->x.rows, op->x.cols);
    const float factor = (float)(1.0 / (1.0 - op->site.rate));
    dispatch_dtype(op->x.dtype, [&](auto element) {
        launch_kernel(launch, dropout_kernel<decltype(element)>, walk.grid, walk.block, 0, *op, factor);
    });
}
