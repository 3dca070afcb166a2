/* On Hopper one warpgroup runs all epilogues of a multiprocessor, and no other warp hides its waits. So the common
 * activations have forms that load several rows ahead and do not branch. The rest stay as in grouped_epilogues.cuh. */
#pragma once

#include "kernels/cuda/grouped_epilogues.cuh"

/* A thread's pack in one row of a tile. Beyond the tile it stands for the nearest pack that exists, and so may load. */
struct OwnPack {
    int staged_row, staged_column;
    int64_t row;
    int column;
    bool exists;

    template <typename T>
    __device__ __forceinline__ T *in(const Matrix &m) const {
        return element_at<T>(m, row, column);
    }
    template <typename T>
    __device__ __forceinline__ void store(const Matrix &m, int skipped, const Pack<T> &pack) const {
        if (exists) store_aligned_pack(in<T>(m) + skipped, pack);
    }
};

/* Calls body(pack, fetch(pack)) for WIDTH columns of the tile, which lie from `column` on in rows that end at `end`. */
template <int WIDTH, typename Fetch, typename Body>
__device__ __forceinline__ void for_batches(const ResultTile &tile, int column, int end, Fetch fetch, Body body) {
    constexpr int ACROSS = WIDTH / PACK, PASS = GROUPED_THREADS / ACROSS, BATCH = 4;
    const int own_row = threadIdx.x / ACROSS, offset = threadIdx.x % ACROSS * PACK;
    const auto pack = [&](int first, int i) {
        const int row = first + i * PASS + own_row;
        return OwnPack{row, offset, (int)tile.row + min(row, tile.rows - 1), min(column + offset, end - PACK),
                       row < tile.rows && column + offset < end};
    };
    decltype(fetch(pack(0, 0))) next[BATCH], current[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; i++) next[i] = fetch(pack(0, i));
#pragma unroll 1
    for (int first = 0; first < tile.rows; first += BATCH * PASS) {
#pragma unroll
        for (int i = 0; i < BATCH; i++) current[i] = next[i];
        if (first + BATCH * PASS < tile.rows) {
#pragma unroll
            for (int i = 0; i < BATCH; i++) next[i] = fetch(pack(first + BATCH * PASS, i));
        }
#pragma unroll
        for (int i = 0; i < BATCH; i++) body(pack(first, i), current[i]);
    }
}

template <Activation FUNCTION, bool GATED, typename T>
__device__ __forceinline__ void activate_tile(const ActivateRows<T> &e, const ResultTile &tile, Staged<T> staged) {
    constexpr int WIDTH = GATED ? TILE_COLUMNS / 2 : TILE_COLUMNS;
    const Middle &m = e.middle;
    const int inner = (int)m.weighted.cols;
    const auto fetch = [&](const OwnPack &at) { return __ldg(m.weight_at + at.row); };
    for_batches<WIDTH>(tile, tile.column / TILE_COLUMNS * WIDTH, inner, fetch, [&](const OwnPack &at, float weight) {
        const Pack<T> x = staged.pack_at(at.staged_row, at.staged_column);
        const Pack<T> up = GATED ? staged.pack_at(at.staged_row, WIDTH + at.staged_column) : Pack<T>{};
        if (m.hidden.data) at.store(m.hidden, 0, x);
        if (m.hidden.data && GATED) at.store(m.hidden, inner, up);
        const Floats a = gated_pack<T>(FUNCTION, INFINITY, unpack(x), GATED, unpack(up), {}).y;
        if (m.weighted.data) at.store(m.weighted, 0, to_pack<T>(a * weight));
    });
}

template <Activation FUNCTION, bool GATED, typename T>
__device__ __forceinline__ void activate_tile(const ActivateRowsBackward<T> &e, const ResultTile &tile,
                                              Staged<T> staged) {
    using Kept = typename ActivateRowsBackward<T>::Kept;
    const Middle &m = e.middle;
    const int inner = (int)m.weighted.cols;
    const auto fetch = [&](const OwnPack &at) {
        const T *x = at.in<T>(m.hidden);
        return Kept{load_aligned_pack(x), GATED ? load_aligned_pack(x + inner) : Pack<T>{},
                    __ldg(m.weight_at + at.row)};
    };
    for_batches<TILE_COLUMNS>(tile, tile.column, inner, fetch, [&](const OwnPack &at, const Kept &kept) {
        const Floats u = unpack(staged.pack_at(at.staged_row, at.staged_column));
        const GatedPack f = gated_pack<T>(FUNCTION, INFINITY, unpack(kept.x), GATED, unpack(kept.up), u * kept.weight);
        at.store(e.d_hidden, 0, to_pack<T>(f.dx));
        if (GATED) at.store(e.d_hidden, inner, to_pack<T>(f.d_up));
        if (m.weighted.data) at.store(m.weighted, 0, to_pack<T>(f.y * kept.weight));
        const float dot = warp_sum(at.exists ? total(u * f.y) : 0.0F, TILE_COLUMNS / PACK);
        if (at.exists && at.staged_column == 0) *element_at<float>(e.dots, at.row, tile.column / TILE_COLUMNS) = dot;
    });
}

template <typename T, typename Epilogue>
__device__ __forceinline__ void finish_activation(const Epilogue &e, bool has_bias, const ResultTile &tile,
                                                  Staged<T> staged) {
    const Middle &m = e.middle;
    const bool whole_packs = ((uintptr_t)m.hidden.data / sizeof(T) | m.hidden.stride | m.weighted.cols) % PACK == 0;
    const bool plain = whole_packs && !has_bias && m.clamp == INFINITY;
    if (plain && m.gated && m.function == ACT_SILU) {
        activate_tile<ACT_SILU, true>(e, tile, staged);
    } else if (plain && !m.gated && m.function == ACT_SQUARED_RELU) {
        activate_tile<ACT_SQUARED_RELU, false>(e, tile, staged);
    } else {
        e.finish(tile, staged);
    }
}

template <typename T>
__device__ __forceinline__ void finish_tile(const ActivateRows<T> &e, const ResultTile &tile, Staged<T> staged) {
    finish_activation(e, e.bias != nullptr, tile, staged);
}

template <typename T>
__device__ __forceinline__ void finish_tile(const ActivateRowsBackward<T> &e, const ResultTile &tile,
                                            Staged<T> staged) {
    finish_activation(e, false, tile, staged);
}

template <typename T>
__device__ __forceinline__ void finish_tile(const StoreRows<T> &e, const ResultTile &tile, Staged<T> staged) {
    e.finish(tile, staged);
}
