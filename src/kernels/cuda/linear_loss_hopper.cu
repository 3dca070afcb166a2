/* Cross-entropy with no pass over the logits. bf16 has fp32's range, so a row's exponentials need not be taken against
 * its largest logit: any reference near it will do, and the label's logit is known before the product.
 *
 *     e[t, j] = 2^(logit[t, j] log2(e) - reference[t])        stored by the product's epilogue, which also sums it
 *     rest[t] = the sum of e[t, j] over j != label;    z[t] = rest[t] + e[t, label]
 *     d_logits[t, j] = factor[t] * (e[t, j], or -rest[t] at the label),    factor[t] = -d_logprob[t] / z[t]
 *
 * The factor goes into the small operands of the two products that follow. If some logit lies too far above its row's
 * label (a loss of 69 or more), the references are raised and the first product runs again. */
#include "kernels/cuda/dense_hopper.cuh"
#include "kernels/cuda/functions.cuh"
#include "kernels/cuda/table.cuh"
#include "kernels/cuda/walk.cuh"
#include "kernels/operands/fused.h"

using namespace dense;

namespace {

using T = __nv_bfloat16;

constexpr float HEADROOM = 40; /* the label's exponential starts as 2^-40 */
constexpr float LARGEST_SUM = 0x1p60F;
constexpr int ROW_THREADS = 128, SUMMING_WARPS = 32;

/* Each has a value for each row. */
struct Rows {
    int count;
    const int32_t *labels;
    float *label_logit; /* times log2(e) */
    float *reference, *rest, *factor;
    float *partials; /* [tiles, rows]: a tile's sum, or if that is too large, minus its largest exponent */
    int tiles;
    int *overflowed; /* one value */
};

struct Exponentials {
    using Element = T;
    static constexpr int BLOCKS = 2, COLUMNS = 192, STAGES = 4, BAND_BYTES = 8 << 20;
    static constexpr bool DOWN_B = false;
    using BlockSums = Sums[COLUMNS / 16];
    using Shared = Outbox<T, 3>;
    CUtensorMap map;
    Rows rows;
    int vocabulary;

    /* Of a lane's two rows in each block. */
    struct Prepared {
        float reference[BLOCKS][2];
        int label[BLOCKS][2];
    };

    static __device__ __forceinline__ int row_of(Corner corner, int block, int lower) {
        return corner.row + block * BLOCK_ROWS + sum_row(2 * lower);
    }

    __device__ __forceinline__ Prepared prepare(Shared &, Mbarrier &, Corner corner) const {
        Prepared own;
#pragma unroll
        for (int i = 0; i < 2 * BLOCKS; i++) {
            const int row = min(row_of(corner, i / 2, i % 2), rows.count - 1);
            own.reference[i / 2][i % 2] = rows.reference[row];
            own.label[i / 2][i % 2] = rows.labels[row];
        }
        return own;
    }

    /* Leaves out the labels, and the columns beyond the vocabulary. Few tiles have either. */
    __device__ __forceinline__ void mask(BlockSums &c, int first, const int (&labels)[2]) const {
        const bool has_label = (unsigned)(labels[0] - first) < COLUMNS || (unsigned)(labels[1] - first) < COLUMNS;
        if (!__any_sync(ALL_LANES, has_label || first + COLUMNS > vocabulary)) return;
        const int origin = first + sum_column(0), end = vocabulary - origin;
        const int places[2] = {labels[0] - origin, labels[1] - origin};
#pragma unroll
        for (int i = 0; i < COLUMNS / 16 * Sums::VALUES; i++) {
            const int column = i / 4 * 8 + i % 2;
            if (column == places[i / 2 % 2] || column >= end) c[i / Sums::VALUES][i % Sums::VALUES] = -INFINITY;
        }
    }

    static __device__ __forceinline__ float largest(const BlockSums &c, int lower) {
        float most = -INFINITY;
#pragma unroll
        for (int i = 0; i < COLUMNS / 16 * Sums::VALUES; i++) {
            if (i / 2 % 2 == lower) most = fmaxf(most, c[i / Sums::VALUES][i % Sums::VALUES]);
        }
        return warp_max(most, 4);
    }

    __device__ __forceinline__ void finish(Shared &own, Mbarrier &, Corner corner, const Prepared &prepared,
                                           Sums (&c)[BLOCKS][COLUMNS / 16], Turns &turns) const {
        const int first = corner.tile * COLUMNS;
#pragma unroll
        for (int block = 0; block < BLOCKS; block++) {
            const float(&reference)[2] = prepared.reference[block];
            mask(c[block], first, prepared.label[block]);
            float sums[2] = {};
#pragma unroll
            for (int offset = 0; offset < COLUMNS; offset += PANEL_COLUMNS) {
                Fragment stored[SLICE_BLOCKS];
#pragma unroll
                for (int i = 0; i < SLICE_BLOCKS; i++) {
                    Sums e;
#pragma unroll
                    for (int v = 0; v < Sums::VALUES; v++)
                        e[v] = exp2_approx(fmaf(c[block][offset / 16 + i][v], LOG2_E, -reference[v / 2 % 2]));
                    sums[0] += (e[0] + e[1]) + (e[4] + e[5]);
                    sums[1] += (e[2] + e[3]) + (e[6] + e[7]);
                    stored[i] = to_fragment<T>(e);
                }
                own.send(map, corner.row + block * BLOCK_ROWS, first + offset, stored, turns);
            }
#pragma unroll
            for (int lower = 0; lower < 2; lower++) {
                float sum = warp_sum(sums[lower], 4);
                if (__any_sync(ALL_LANES, sum > LARGEST_SUM)) {
                    const float exponent = fmaf(largest(c[block], lower), LOG2_E, -reference[lower]);
                    if (sum > LARGEST_SUM) sum = -exponent;
                }
                const int row = row_of(corner, block, lower);
                if (threadIdx.x % 4 == 0 && row < rows.count)
                    rows.partials[(int64_t)corner.tile * rows.count + row] = sum;
            }
        }
    }
};

/* Calls visit(place) for this thread's packs in the block's row. */
template <typename Visit>
__device__ __forceinline__ void each_pack(int64_t columns, Visit visit) {
    for (int64_t column = threadIdx.x * PACK; column < columns; column += ROW_THREADS * PACK) {
        visit(Place{blockIdx.x, column, pack_count(column, columns)});
    }
}

__global__ void __launch_bounds__(ROW_THREADS) label_logits_kernel(LinearLoss op, Rows rows) {
    const int row = blockIdx.x, label = op.labels[row];
    float sum = 0.0F;
    each_pack(op.x.cols, [&](const Place &at) {
        sum += total(unpack(load_pack<T>(op.x, at)) * unpack(load_pack<T>(op.weight, {label, at.column, at.count})));
    });
    sum = block_sum(sum) * LOG2_E;
    if (threadIdx.x > 0) return;
    rows.label_logit[row] = sum;
    rows.reference[row] = sum + HEADROOM;
    if (row == 0) *rows.overflowed = 0;
}

/* A lane takes a row, and a warp every SUMMING_WARPS-th tile. A row that overflows twice has logits that are not
 * finite, or so large that fp32 cannot tell their differences. */
__global__ void __launch_bounds__(SUMMING_WARPS *WARP) sum_rows_kernel(Rows rows, bool again) {
    __shared__ float sums[SUMMING_WARPS][WARP], lowest[SUMMING_WARPS][WARP];
    if (again && !*rows.overflowed) return;
    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, row = blockIdx.x * WARP + lane;
    float sum = 0.0F, least = 0.0F;
#pragma unroll 8
    for (int tile = warp; tile < rows.tiles; tile += SUMMING_WARPS) {
        const float partial = rows.partials[(int64_t)tile * rows.count + min(row, rows.count - 1)];
        sum += partial;
        least = fminf(least, partial);
    }
    sums[warp][lane] = sum;
    lowest[warp][lane] = least;
    __syncthreads();
    if (warp > 0 || row >= rows.count) return;
    for (int i = 1; i < SUMMING_WARPS; i++) {
        sum += sums[i][lane];
        least = fminf(least, lowest[i][lane]);
    }
    rows.rest[row] = least < 0.0F ? NAN : sum;
    if (least == 0.0F || again) return;
    rows.reference[row] -= least;
    *rows.overflowed = 1;
}

/* Finishes a row's numbers, and scales its x for the weight's gradient. */
__global__ void __launch_bounds__(ROW_THREADS) factors_kernel(LinearLoss op, Rows rows, Matrix scaled_x) {
    const int row = blockIdx.x;
    const float rest = rows.rest[row], exponent = rows.label_logit[row] - rows.reference[row];
    const float factor = -op.d_logprob[row] / (rest + exp2f(exponent));
    if (threadIdx.x == 0) {
        const float odds = rest * exp2f(-exponent);
        op.logprob[row] = isfinite(odds) ? -log1pf(odds) : (exponent - log2f(rest)) * LN_2;
        rows.factor[row] = factor;
        *element_at<T>(op.logits, row, op.labels[row]) = from_float<T>(-rest);
    }
    if (!op.d_weight.data) return;
    each_pack(op.x.cols,
              [&](const Place &at) { store_floats<T>(scaled_x, at, unpack(load_pack<T>(op.x, at)) * factor); });
}

__global__ void __launch_bounds__(ROW_THREADS) scale_rows_kernel(Matrix unscaled, const float *factors, Matrix dx) {
    const float factor = factors[blockIdx.x];
    each_pack(dx.cols,
              [&](const Place &at) { store_floats<T>(dx, at, unpack(load_pack<float>(unscaled, at)) * factor); });
}

Rows exponentiate(Launch *launch, const LinearLoss &op) {
    Rows rows = {(int)op.x.rows, op.labels};
    for (float **array : {&rows.label_logit, &rows.reference, &rows.rest, &rows.factor})
        *array = scratch_array<float>(launch, rows.count);
    rows.tiles = ceil_div(op.weight.rows, Exponentials::COLUMNS);
    rows.partials = scratch_array<float>(launch, (int64_t)rows.tiles * rows.count);
    rows.overflowed = scratch_array<int>(launch, 1);
    const Exponentials epilogue = {boxes_map(launch, op.logits, WARP_ROWS), rows, (int)op.weight.rows};
    launch_kernel(launch, label_logits_kernel, rows.count, ROW_THREADS, 0, op, rows);
    for (const bool again : {false, true}) {
        launch_product(launch, op.x, op.weight, false, epilogue, again ? rows.overflowed : nullptr);
        launch_kernel(launch, sum_rows_kernel, ceil_div(rows.count, WARP), SUMMING_WARPS * WARP, 0, rows, again);
    }
    return rows;
}

} // namespace

bool cuda_linear_loss(Launch *launch, const LinearLoss *op) {
    if (!cuda_device(launch)->hopper || op->x.dtype != DTYPE_BF16) return false;
    if (!is_boxed(op->x) || !is_boxed(op->weight) || !is_boxed(op->logits)) return false;
    const Rows rows = exponentiate(launch, *op);
    const Matrix scaled_x = scratch_matrix(launch, op->x.rows, op->x.cols, DTYPE_BF16, PACK);
    launch_kernel(launch, factors_kernel, rows.count, ROW_THREADS, 0, *op, rows, scaled_x);
    if (op->dx.data) {
        const Matrix unscaled = scratch_matrix(launch, op->dx.rows, op->dx.cols, DTYPE_F32, PACK);
        const Matmul product = {op->logits, op->weight, unscaled};
        cuda_matmul(launch, &product);
        launch_kernel(launch, scale_rows_kernel, rows.count, ROW_THREADS, 0, unscaled, rows.factor, op->dx);
    }
    if (op->d_weight.data) {
        const Matmul product = {op->logits, scaled_x, op->d_weight, true, false, !op->overwrite};
        cuda_matmul(launch, &product);
    }
    return true;
}
