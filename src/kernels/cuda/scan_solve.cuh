/* The triangular solves of scan_prepare.cu: from a chunk's A and P to T = (I + A)^-1 and M = P T, in fp32.
 *
 * T's diagonal blocks are found by substitution. The rest of T, and M, solve Z (I + A) = B with B = I or P, a row of
 * blocks at a time, by products of tf32 halves:
 *     Z_ij = (B_ij - the sum over m > j of Z_im A_mj) T_jj
 * A later row takes more products, so a warp with a late row of T has an early row of M. */
#pragma once

#include "kernels/cuda/scan_chunks.cuh"

constexpr int SYSTEM_STRIDE = CHUNK + SIDE + 4; /* the 4 spreads a fragment over all banks */

/* A, whose diagonal blocks become those of T, and P^T, which lies one block further right to be clear of them. */
using System = float[CHUNK][SYSTEM_STRIDE];

/* The warp's rows of A below the diagonal and P^T on and above it, from its diagonal block round to the one before. */
struct Rows {
    Sums blocks[BLOCKS];
};

__device__ __forceinline__ int column_block(int turn) {
    return (warp_index() + turn) % BLOCKS;
}

/* Whether Rows::blocks[turn] lies wholly below the diagonal. */
__device__ __forceinline__ bool is_earlier(int turn) {
    return turn > 0 && warp_index() + turn >= BLOCKS;
}

struct Halves {
    uint32_t high, low;
};

__device__ __forceinline__ Halves split_tf32(float x) {
    const uint32_t high = __float_as_uint(x) & 0xffffe000U;
    return {high, __float_as_uint(x - __uint_as_float(high))};
}

/* c += a b to some 20 bits, where `b` is a block's corner in a System. Sums are taken as an operand as they lie, which
 * permutes k; the rows of b are read in the same order. */
__device__ __forceinline__ void multiply_add_precisely(Sums &c, const Sums &a, const float *b) {
#pragma unroll
    for (int k = 0; k < 2; k++) {
        const Halves own[4] = {split_tf32(a.halves[k][0]), split_tf32(a.halves[k][2]), split_tf32(a.halves[k][1]),
                               split_tf32(a.halves[k][3])};
        const uint32_t high[4] = {own[0].high, own[1].high, own[2].high, own[3].high};
        const uint32_t low[4] = {own[0].low, own[1].low, own[2].low, own[3].low};
#pragma unroll
        for (int n = 0; n < 2; n++) {
            const float *column = b + sum_column(4 * k) * SYSTEM_STRIDE + sum_row(2 * n);
            const Halves b0 = split_tf32(column[0]), b1 = split_tf32(column[SYSTEM_STRIDE]);
            mma_m16n8k8_tf32(c.halves[n], low, b0.high, b1.high);
            mma_m16n8k8_tf32(c.halves[n], high, b0.low, b1.low);
            mma_m16n8k8_tf32(c.halves[n], high, b0.high, b1.high);
        }
    }
}

/* Replaces the block at `corner`, of which it reads what is below the diagonal, by (I + that)^-1: a column to a lane.
 */
__device__ __forceinline__ void invert_diagonal_block(float *corner) {
    const int column = lane_index() % SIDE;
    float x[SIDE];
#pragma unroll
    for (int t = 0; t < SIDE; t++) {
        x[t] = t == column ? 1.0F : 0.0F;
#pragma unroll
        for (int s = 0; s < t; s += 4) {
            const float4 loaded = *reinterpret_cast<const float4 *>(corner + t * SYSTEM_STRIDE + s);
            const float a[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
            for (int i = 0; i < 4; i++) {
                if (s + i < t) x[t] -= a[i] * x[s + i];
            }
        }
    }
    __syncwarp();
    if (lane_index() >= SIDE) return;
#pragma unroll
    for (int t = 0; t < SIDE; t++) corner[t * SYSTEM_STRIDE + column] = x[t];
}

/* Writes one of the warp's blocks of rows. */
__device__ __forceinline__ void store_block(System &system, int block, const Sums &x) {
#pragma unroll
    for (int i = 0; i < Sums::VALUES; i += 2) {
        *reinterpret_cast<float2 *>(&system[SIDE * warp_index() + sum_row(i)][SIDE * block + sum_column(i)]) =
            make_float2(x[i], x[i + 1]);
    }
}

/* The block of P at token (t, s). */
__device__ __forceinline__ Sums load_p(const System &system, int t, int s) {
    return make_sums([&](int i) {
        const float p = system[s + sum_column(i)][SIDE + t + sum_row(i)];
        return s + sum_column(i) <= t + sum_row(i) ? p : 0.0F;
    });
}

/* Rounds the block of T or M at token (t, s) into its triangle of the mixing matrix. */
template <bool OF_T, typename T>
__device__ __forceinline__ void store_solved(Tile<T, CHUNK> mixing, int t, int s, bool diagonal, const Sums &z) {
#pragma unroll
    for (int i = 0; i < Sums::VALUES; i++) {
        const int row = sum_row(i), column = sum_column(i);
        if (diagonal && (OF_T ? column >= row : column > row)) continue;
        *(OF_T ? mixing.in_block(t, s, row, column) : mixing.in_block(s, t, column, row)) = from_float<T>(z[i]);
    }
}

/* Finds one row of blocks of T or M, from the diagonal leftwards. */
template <bool OF_T, typename T>
__device__ __forceinline__ void solve_row(const System &system, int block, Tile<T, CHUNK> mixing) {
    const int t = SIDE * block;
    Sums rest[BLOCKS] = {}; /* of B, by distance from the diagonal */
#pragma unroll
    for (int distance = 0; distance < BLOCKS; distance++) {
        if (!OF_T && distance <= block) rest[distance] = load_p(system, t, t - SIDE * distance);
    }
#pragma unroll
    for (int distance = 0; distance < BLOCKS; distance++) {
        if (distance > block) break;
        const int s = t - SIDE * distance;
        Sums z = {};
        if (OF_T && distance == 0) {
            z = gather_rows(system, block, [&](int r) { return t + r; });
        } else {
            multiply_add_precisely(z, rest[distance], &system[s][s]);
        }
        store_solved<OF_T>(mixing, t, s, distance == 0, z);
#pragma unroll
        for (int further = distance + 1; further < BLOCKS; further++) {
            if (further <= block) multiply_add_precisely(rest[further], -1.0F * z, &system[s][t - SIDE * further]);
        }
    }
}

/* Fills `mixing` with T below the diagonal and M^T on and above it. It takes BLOCKS warps, and ends in a barrier. */
template <typename T>
__device__ __forceinline__ void solve_chunk(const Rows &rows, System &system, Tile<T, CHUNK> mixing) {
    const int warp = warp_index();
    store_block(system, warp, rows.blocks[0]);
#pragma unroll
    for (int turn = 0; turn < BLOCKS; turn++) {
        store_block(system, column_block(turn) + (is_earlier(turn) ? 0 : 1), rows.blocks[turn]);
    }
    __syncwarp();
    invert_diagonal_block(&system[SIDE * warp][SIDE * warp]);
    __syncthreads();
    solve_row<true>(system, warp, mixing);
    solve_row<false>(system, BLOCKS - 1 - warp, mixing);
    __syncthreads();
}
