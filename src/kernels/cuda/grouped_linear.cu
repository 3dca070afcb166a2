/* The experts' grouped products, one at a time. Each place counts as a token that chose one expert with a weight of 1.
 */
#include "kernels/cuda/experts.cuh"
#include "kernels/cuda/grouped_loops.cuh"
#include "kernels/cuda/table.cuh"
#include "kernels/operands/pairs.h"

namespace {

constexpr int THREADS = 256;

__global__ void __launch_bounds__(THREADS) own_pairs_kernel(int32_t *pair_at, float *weights, int64_t places) {
    const int64_t place = (int64_t)blockIdx.x * THREADS + threadIdx.x;
    if (place >= places) return;
    pair_at[place] = (int32_t)place;
    weights[place] = 1.0F;
}

Experts as_experts(Launch *launch, const GroupedLinear &op, const Matrix &by_place) {
    int32_t *pair_at = scratch_array<int32_t>(launch, by_place.rows);
    float *weights = scratch_array<float>(launch, by_place.rows);
    launch_kernel(launch, own_pairs_kernel, ceil_div(by_place.rows, THREADS), THREADS, 0, pair_at, weights,
                  by_place.rows);
    Experts experts = {};
    experts.experts = op.experts;
    experts.top_k = 1;
    experts.starts = op.starts;
    experts.pair_at = experts.place_of = pair_at;
    experts.weights = weights;
    experts.x = by_place;
    return experts;
}

/* The epilogue stores whole packs, so any other result goes through scratch. */
template <typename T, Form FORM>
void multiply(Launch *launch, const Experts &experts, const Places &places, const Matrix &weight, const float *bias,
              const Matrix &result) {
    const bool direct = has_whole_packs(result);
    const Matrix rows = direct ? result : place_rows(launch, experts, result.cols, result.dtype);
    const GroupedProduct p = {places.groups, {experts.x, nullptr}, first_expert(experts, weight), (int)result.cols};
    grouped_product<T, FORM, GATHERS_NEITHER>(launch, p, StoreRows<T>{rows, bias, places.weight_at});
    const Combine copy = {rows, {}, result, 1.0F};
    if (!direct) cuda_combine(launch, &copy);
}

template <typename T>
void backward(Launch *launch, const GroupedLinear &op) {
    const Experts experts = as_experts(launch, op, op.dy);
    const Places places = find_places(launch, experts);
    if (op.dx.data) multiply<T, Form::INPUT_GRADIENT>(launch, experts, places, op.weight, nullptr, op.dx);
    if (!op.d_weight.data) return;
    const GroupedProduct p = {places.groups, {op.dy, nullptr}, {op.x, places.token_at}, (int)op.d_weight.cols};
    const AddToGradient add = {op.d_weight, has_whole_packs(op.d_weight), false};
    grouped_product<T, Form::WEIGHT_GRADIENT, GATHERS_B>(launch, p, add);
}

} // namespace

void cuda_grouped_linear(Launch *launch, const GroupedLinear *op) {
    const Experts experts = as_experts(launch, *op, op->x);
    const Places places = find_places(launch, experts);
    dispatch_dtype(op->x.dtype, [&](auto element) {
        multiply<decltype(element), Form::FORWARD>(launch, experts, places, op->weight, op->bias, op->y);
    });
}

void cuda_grouped_linear_backward(Launch *launch, const GroupedLinear *op) {
    dispatch_dtype(op->dy.dtype, [&](auto element) { backward<decltype(element)>(launch, *op); });
}
