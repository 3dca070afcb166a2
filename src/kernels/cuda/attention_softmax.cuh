/* The running softmax of the forward passes on tensor cores. Weights are exp(s - reference), and a row moves its
 * reference, and rescales its sums, only when a score exceeds it by a wide margin; so most steps need no exchange
 * between lanes. */
#pragma once

#include "kernels/cuda/attention_flash.cuh"

template <int M, int WIDTH>
__device__ __forceinline__ void scale_rows(Sums (&o)[M][WIDTH], const float (&factors)[2 * M]) {
    for_sums<M, WIDTH>([&](int m, int n, int i) { o[m][n][i] *= factors[row_index(m, i)]; });
}

constexpr float MARGIN = 6.0F; /* weights stay below 2^6, well inside fp16 */

/* A lane's share of its rows' softmax. `reference` is in powers of 2, and `largest` is of q . k before scaling. */
template <int M>
struct Softmax {
    RowSoftmax rows[2 * M];

    __device__ __forceinline__ Softmax() {
        for (RowSoftmax &row : rows) row = {LOWEST_REFERENCE, 0, -INFINITY};
    }

    /* Each row decides for itself; the others' factor is exactly 1. */
    template <typename Rescale>
    __device__ __forceinline__ void move_references(float scale, Rescale rescale) {
        float shrink[2 * M];
#pragma unroll
        for (int r = 0; r < 2 * M; r++) {
            const float top = warp_max(rows[r].largest, 4) * scale;
            const bool moves = top > rows[r].reference + MARGIN;
            shrink[r] = moves ? exp2_approx(rows[r].reference - top) : 1.0F;
            if (moves) rows[r].reference = top;
            rows[r].sum *= shrink[r];
        }
        rescale(shrink);
    }

    /* Moves the references that the products `s` exceed. If any moves, rescale(factors) must shrink the output. */
    template <int N, typename Rescale>
    __device__ __forceinline__ void make_room(const Sums (&s)[M][N], float scale, Rescale rescale) {
        for_sums<M, N>([&](int m, int n, int i) {
            RowSoftmax &row = rows[row_index(m, i)];
            row.largest = fmaxf(row.largest, s[m][n][i]);
        });
        bool exceeded = false;
        for (const RowSoftmax &row : rows) exceeded |= row.largest * scale > row.reference + MARGIN;
        if (__any_sync(ALL_LANES, exceeded)) move_references(scale, rescale);
    }

    /* Turns products into weights. */
    template <int N>
    __device__ __forceinline__ void exponentiate(Sums (&s)[M][N], float scale) {
        for_sums<M, N>([&](int m, int n, int i) {
            RowSoftmax &row = rows[row_index(m, i)];
            s[m][n][i] = exp2_approx(fmaf(s[m][n][i], scale, -row.reference));
            row.sum += s[m][n][i];
        });
    }

    template <int WIDTH>
    __device__ __forceinline__ void finish(Sums (&o)[M][WIDTH], const Attention &op, const DecodedParts &parts,
                                           const Job &job, int first_row) const {
        float factors[2 * M];
#pragma unroll
        for (int r = 0; r < 2 * M; r++) {
            const RowSoftmax whole = {rows[r].reference * LN_2, warp_sum(rows[r].sum, 4),
                                      warp_max(rows[r].largest, 4) * op.scale};
            factors[r] = finish_row(op, parts, job, first_row + lane_row(r), whole, threadIdx.x % 4 == 0);
        }
        scale_rows(o, factors);
    }
};
