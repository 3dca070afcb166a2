/* The experts' backward pass is four grouped products. The first gathers its rows from dy, and its epilogue goes back
 * through the activation, makes w a again, and takes the weights' gradient from u . a, so no term had to be kept. */
#include "kernels/cuda/experts.cuh"
#include "kernels/cuda/grouped_loops.cuh"
#include "kernels/cuda/table.cuh"

namespace {

constexpr int THREADS = 256, WARPS = THREADS / WARP;

__global__ void __launch_bounds__(THREADS) sum_dots_kernel(const int32_t *place_of, Matrix dots, float *d_weights) {
    const int64_t pair = (int64_t)blockIdx.x * THREADS + threadIdx.x;
    if (pair >= dots.rows) return;
    const int32_t place = place_of[pair];
    float sum = 0.0F;
    for (int i = 0; place >= 0 && i < dots.cols; i++) sum += *element_at<float>(dots, place, i);
    d_weights[pair] = sum;
}

/* d_weights[pair] += dy[token] . b2[expert]. A block takes a run, and a warp a place. */
__global__ void __launch_bounds__(THREADS) bias_dots_kernel(Experts op, Places places) {
    const Run run = places.groups.runs[blockIdx.x];
    for (int place = run.first + threadIdx.x / WARP; place < run.first + run.count; place += WARPS) {
        float dot = 0.0F;
        for (int64_t column = threadIdx.x % WARP * PACK; column < op.dy.cols; column += WARP * PACK) {
            const Place at = {places.token_at[place], column, pack_count(column, op.dy.cols)};
            dot += total(load_any(op.dy, at) * load_floats(op.b2 + run.expert * op.dy.cols + column, at.count));
        }
        dot = warp_sum(dot);
        if (threadIdx.x % WARP == 0) op.d_weights[op.pair_at[place]] += dot;
    }
}

/* d_bias[expert] += the sum of the expert's rows, each times its weight if there are weights. */
__global__ void __launch_bounds__(WALK_THREADS)
    bias_gradient_kernel(Groups groups, Gathered rows, const float *weight_at, float *d_bias) {
    const Place at = first_place(rows.matrix.cols);
    for (int expert = blockIdx.y; expert < groups.experts; expert += gridDim.y) {
        const int first = groups.starts[expert], end = groups.starts[expert + 1];
        if (first == end) continue;
        Floats sum = {};
        for (int place = first + threadIdx.y; place < end; place += blockDim.y) {
            const Floats row = load_any(rows.matrix, {rows.row_at ? rows.row_at[place] : place, at.column, at.count});
            sum = sum + row * (weight_at ? weight_at[place] : 1.0F);
        }
        sum = sum_down_block(sum);
        float *own = d_bias + expert * rows.matrix.cols + at.column;
        if (threadIdx.y == 0) store_floats(own, load_floats(own, at.count) + sum, at.count);
    }
}

void add_bias_gradient(Launch *launch, const Groups &groups, const Gathered &rows, const float *weight_at,
                       float *d_bias) {
    if (!d_bias) return;
    Walk walk = walk_once(1, rows.matrix.cols);
    walk.grid.y = min_i64(groups.experts, MOST_GRID_ROWS);
    launch_kernel(launch, bias_gradient_kernel, walk.grid, walk.block, 0, groups, rows, weight_at, d_bias);
}

/* No product has a job for an expert without pairs. Grid.x counts experts, and grid.y shares out an expert's rows. */
__global__ void __launch_bounds__(THREADS) clear_idle_kernel(Groups groups, Matrix gradient) {
    if (groups.starts[blockIdx.x] < groups.starts[blockIdx.x + 1]) return;
    const int64_t height = gradient.rows / groups.experts;
    for (int64_t row = blockIdx.y * WARPS + threadIdx.x / WARP; row < height; row += gridDim.y * WARPS) {
        for (int64_t column = threadIdx.x % WARP * PACK; column < gradient.cols; column += WARP * PACK) {
            store_floats<float>(gradient, {blockIdx.x * height + row, column, pack_count(column, gradient.cols)}, {});
        }
    }
}

template <typename T, Gathers GATHERS>
void add_weight_gradient(Launch *launch, const Groups &groups, const Gathered &d_outputs, const Gathered &inputs,
                         const Matrix &gradient, bool overwrite) {
    if (!gradient.data) return;
    constexpr int CLEARING_BLOCKS = 8;
    if (overwrite) {
        launch_kernel(launch, clear_idle_kernel, dim3(groups.experts, CLEARING_BLOCKS), THREADS, 0, groups, gradient);
    }
    grouped_product<T, Form::WEIGHT_GRADIENT, GATHERS>(launch, {groups, d_outputs, inputs, (int)gradient.cols},
                                                       AddToGradient{gradient, has_whole_packs(gradient), overwrite});
}

template <typename T>
void backward(Launch *launch, const Experts &op) {
    const Places places = find_places(launch, op);
    const Groups &groups = places.groups;
    const Middle middle = middle_of(launch, op, places, op.d_w2.data != nullptr);
    const Gathered x = {op.x, places.token_at}, dy = {op.dy, places.token_at};
    const Gathered d_hidden = {place_rows(launch, op, op.hidden.cols, op.x.dtype), nullptr};
    const Matrix dots = place_rows(launch, op, ceil_div(op.w2.cols, DOT_COLUMNS), DTYPE_F32);
    const Matrix terms = place_rows(launch, op, op.x.cols, op.x.dtype);

    grouped_product<T, Form::INPUT_GRADIENT, GATHERS_A>(launch, {groups, dy, first_expert(op, op.w2), (int)op.w2.cols},
                                                        ActivateRowsBackward<T>{middle, d_hidden.matrix, dots});
    launch_kernel(launch, sum_dots_kernel, ceil_div(dots.rows, THREADS), THREADS, 0, op.place_of, dots, op.d_weights);
    if (op.b2) launch_kernel(launch, bias_dots_kernel, groups.most_runs, THREADS, 0, op, places);

    add_weight_gradient<T, GATHERS_A>(launch, groups, dy, {middle.weighted, nullptr}, op.d_w2, op.overwrite);
    add_bias_gradient(launch, groups, dy, places.weight_at, op.d_b2);
    add_weight_gradient<T, GATHERS_B>(launch, groups, d_hidden, x, op.d_w1, op.overwrite);
    add_bias_gradient(launch, groups, d_hidden, nullptr, op.d_b1);

    grouped_product<T, Form::INPUT_GRADIENT, GATHERS_NEITHER>(
        launch, {groups, d_hidden, first_expert(op, op.w1), (int)terms.cols}, StoreRows<T>{terms, nullptr, nullptr});
    sum_terms(launch, op, terms, {}, op.dx);
}

} // namespace

void cuda_experts_backward(Launch *launch, const Experts *op) {
    dispatch_dtype(op->x.dtype, [&](auto element) { backward<decltype(element)>(launch, *op); });
}
