/* The experts' forward pass is two grouped products and a sum. The first gathers its rows from x and ends in the
 * activation and the weights; the second leaves a term for each place. */
#include "kernels/cuda/experts.cuh"
#include "kernels/cuda/grouped_loops.cuh"
#include "kernels/cuda/table.cuh"

namespace {

__global__ void paired_rows_kernel(int32_t *row_at, int64_t inner) {
    const int64_t column = blockIdx.x * TILE_COLUMNS + threadIdx.x;
    row_at[column] = (int32_t)paired_row(column, inner);
}

/* x w1^T, with the rows of a gated w1 in the order that puts each gate in one tile with its up. */
GroupedProduct first_product(Launch *launch, const Experts &op, const Places &places) {
    GroupedProduct p = {places.groups, {op.x, places.token_at}, first_expert(op, op.w1), (int)op.w2.cols};
    if (!op.gated) return p;
    p.columns = (int)round_up(2 * op.w2.cols, TILE_COLUMNS);
    int32_t *row_at = scratch_array<int32_t>(launch, p.columns);
    launch_kernel(launch, paired_rows_kernel, p.columns / TILE_COLUMNS, TILE_COLUMNS, 0, row_at, op.w2.cols);
    p.b.row_at = row_at;
    return p;
}

template <typename T>
void forward(Launch *launch, const Experts &op) {
    const Places places = find_places(launch, op);
    const Middle middle = middle_of(launch, op, places, op.y.data != nullptr);
    grouped_product<T, Form::FORWARD, GATHERS_BOTH>(launch, first_product(launch, op, places),
                                                    ActivateRows<T>{middle, op.b1});
    if (!op.y.data) return;

    const Matrix terms = place_rows(launch, op, op.x.cols, op.x.dtype);
    const GroupedProduct second = {places.groups, {middle.weighted, nullptr}, first_expert(op, op.w2), (int)terms.cols};
    grouped_product<T, Form::FORWARD, GATHERS_NEITHER>(launch, second, StoreRows<T>{terms, op.b2, places.weight_at});
    sum_terms(launch, op, terms, op.base, op.y);
}

} // namespace

void cuda_experts(Launch *launch, const Experts *op) {
    dispatch_dtype(op->x.dtype, [&](auto element) { forward<decltype(element)>(launch, *op); });
}
