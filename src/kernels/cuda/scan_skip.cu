/* The gradients of a scan's term skip * v, for the backward passes that leave it out. Bound by memory. */
#include "kernels/cuda/scan.cuh"

namespace {

constexpr int WARPS = 8, THREADS = WARPS * WARP;

/* A warp to each token and head. `products` receives v . d_o. */
template <typename T>
__global__ void __launch_bounds__(THREADS) skip_gradients(const Scan op, float *products) {
    const int64_t i = (int64_t)blockIdx.x * WARPS + threadIdx.x / WARP, token = i / op.value_heads;
    if (token >= op.borders.tokens) return;
    const int head = (int)(i % op.value_heads);
    float product = 0;
    for (int j = threadIdx.x % WARP; j < op.value_dim; j += WARP) {
        const int column = head * op.value_dim + j;
        const float d_o = to_float(*element_at<T>(op.d_o, token, column));
        T *dv = element_at<T>(op.dv, token, column);
        *dv = from_float<T>(to_float(*dv) + op.skip[head] * d_o);
        product += d_o * to_float(*element_at<T>(op.v, token, column));
    }
    product = warp_sum(product);
    if (threadIdx.x % WARP == 0) products[i] = product;
}

} // namespace

void add_skip_products(Launch *launch, const Scan &op, float *products) {
    const ColumnSum sum = {matrix_dense(products, op.borders.tokens, op.value_heads, DTYPE_F32), op.d_skip};
    cuda_column_sum(launch, &sum);
}

void add_skip_gradients(Launch *launch, const Scan &op) {
    if (!op.skip) return;
    const int64_t count = op.borders.tokens * op.value_heads;
    float *products = scratch_array<float>(launch, count);
    dispatch_dtype(op.v.dtype, [&](auto element) {
        launch_kernel(launch, skip_gradients<decltype(element)>, (unsigned)ceil_div(count, WARPS), THREADS, 0, op,
                      products);
    });
    if (op.d_skip) add_skip_products(launch, op, products);
}
