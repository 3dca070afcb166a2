/* What becomes of a staged tile. An epilogue names the type `Sum` in which it wants the sums. GROUPED_THREADS threads
 * call `finish`, which has no barrier inside. They may call `prefetch` a few microseconds earlier; what is fetched a
 * whole tile ahead has left the cache again. */
#pragma once

#include "kernels/cuda/activate.cuh"
#include "kernels/cuda/grouped.cuh"

/* Calls body(row, at, fetch(at)) for this thread's packs of the staged rows. `at` is the pack's place in a matrix that
 * has the tile's rows, among `width` columns from `column` on. A row takes `width` / PACK consecutive lanes, and whole
 * warps make each call: beyond the tile's rows or column `end`, at.count is 0. What `fetch` loads arrives while the
 * pack before is worked on. */
template <typename Fetch, typename Body>
__device__ __forceinline__ void for_own_packs(const ResultTile &tile, int column, int width, int64_t end, Fetch fetch,
                                              Body body) {
    const int across = width / PACK, pass = GROUPED_THREADS / across, own_row = (int)threadIdx.x / across;
    const int own_column = column + (int)threadIdx.x % across * PACK, count = pack_count(own_column, end);
    const auto place = [&](int row) { return Place{tile.row + row, own_column, row < tile.rows ? count : 0}; };
    auto next = fetch(place(own_row));
#pragma unroll 1
    for (int row = own_row; row < own_row + tile.rows; row += pass) {
        const auto fetched = next;
        next = fetch(place(row + pass));
        body(row, place(row), fetched);
    }
}

/* The weight of the pack's place. */
__device__ __forceinline__ float weight_of(const float *weight_at, const Place &at) {
    return at.count > 0 ? weight_at[at.row] : 0.0F;
}

/* Brings the tile's rows of `m`, from `column` on, into the cache. */
template <typename T>
__device__ __forceinline__ void prefetch_tile(const Matrix &m, const ResultTile &tile, int64_t column) {
    constexpr int LINE = 128 / sizeof(T), ACROSS = TILE_COLUMNS / LINE;
    const int offset = threadIdx.x % ACROSS * LINE;
    if (offset >= tile.columns) return;
#pragma unroll 1
    for (int row = threadIdx.x / ACROSS; row < tile.rows; row += GROUPED_THREADS / ACROSS) {
        prefetch_line(element_at<T>(m, tile.row + row, column + offset));
    }
}

/* The activation between an expert's two products, and its operands, which have a row for each place. */
struct Middle {
    Activation function;
    float clamp;
    bool gated;
    const float *weight_at;
    Matrix hidden;   /* [gate | up] if gated */
    Matrix weighted; /* w a */

    __device__ __forceinline__ Place up_of(Place at) const {
        return {at.row, at.column + weighted.cols, gated ? at.count : 0};
    }
};

/* A gated tile holds half as many gates, then their ups. This is the row of w1 for each column of such a result. */
PORTABLE_INLINE int64_t paired_row(int64_t column, int64_t inner) {
    constexpr int HALF = TILE_COLUMNS / 2;
    return column / HALF % 2 * inner + min_i64(column / TILE_COLUMNS * HALF + column % HALF, inner - 1);
}

/* Of x w1^T: writes `hidden` and `weighted`, where they are present. */
template <typename T>
struct ActivateRows {
    using Sum = T;
    Middle middle;
    const float *bias;

    __device__ __forceinline__ void prefetch(const ResultTile &) const {}

    __device__ __forceinline__ Floats keep(const ResultTile &tile, Pack<T> pack, const Place &at) const {
        if (bias) {
            const float *own = bias + (int64_t)tile.expert * middle.hidden.cols + at.column;
            pack = to_pack<T>(unpack(pack) + load_floats(own, at.count));
        }
        if (middle.hidden.data) store_pack(element_at<T>(middle.hidden, at.row, at.column), pack, at.count);
        return unpack(pack);
    }

    __device__ __forceinline__ void finish(const ResultTile &tile, Staged<T> staged) const {
        const int width = middle.gated ? TILE_COLUMNS / 2 : TILE_COLUMNS, column = tile.column / TILE_COLUMNS * width;
        const auto fetch = [&](const Place &at) { return weight_of(middle.weight_at, at); };
        for_own_packs(tile, column, width, middle.weighted.cols, fetch, [&](int row, const Place &at, float weight) {
            if (at.count == 0) return;
            const int offset = (int)at.column - column;
            const Floats x = keep(tile, staged.pack_at(row, offset), at);
            const Floats up =
                middle.gated ? keep(tile, staged.pack_at(row, width + offset), middle.up_of(at)) : Floats{};
            if (!middle.weighted.data) return;
            const Floats a = gated_pack<T>(middle.function, middle.clamp, x, middle.gated, up, {}).y;
            store_floats<T>(middle.weighted, at, a * weight);
        });
    }
};

/* Of u = dy w2: writes d_hidden, `weighted` if it is present, and the tile's part of each place's u . a. */
template <typename T>
struct ActivateRowsBackward {
    using Sum = T;
    Middle middle;
    Matrix d_hidden;
    Matrix dots; /* fp32 [places, tiles across] */

    __device__ __forceinline__ void prefetch(const ResultTile &tile) const {
        prefetch_tile<T>(middle.hidden, tile, tile.column);
        if (middle.gated) prefetch_tile<T>(middle.hidden, tile, middle.weighted.cols + tile.column);
    }

    struct Kept {
        Pack<T> x, up;
        float weight;
    };

    __device__ __forceinline__ void finish(const ResultTile &tile, Staged<T> staged) const {
        const auto fetch = [&](const Place &at) {
            return Kept{load_pack<T>(middle.hidden, at), load_pack<T>(middle.hidden, middle.up_of(at)),
                        weight_of(middle.weight_at, at)};
        };
        const auto differentiate = [&](int row, const Place &at, const Kept &kept) {
            const Floats u = unpack(staged.pack_at(row, (int)at.column - tile.column));
            const GatedPack f = gated_pack<T>(middle.function, middle.clamp, unpack(kept.x), middle.gated,
                                              unpack(kept.up), u * kept.weight);
            store_floats<T>(d_hidden, at, f.dx);
            store_floats<T>(d_hidden, middle.up_of(at), f.d_up);
            if (middle.weighted.data) store_floats<T>(middle.weighted, at, f.y * kept.weight);

            const float dot = warp_sum(total(u * f.y), TILE_COLUMNS / PACK); /* beyond the columns, u is 0 */
            if (at.count > 0 && at.column == tile.column) {
                *element_at<float>(dots, at.row, tile.column / TILE_COLUMNS) = dot;
            }
        };
        for_own_packs(tile, tile.column, TILE_COLUMNS, middle.weighted.cols, fetch, differentiate);
    }
};

/* Writes each place's term, with its weight times the expert's bias if there is one. */
template <typename T>
struct StoreRows {
    using Sum = T;
    Matrix terms; /* its rows are aligned, and have room for whole packs */
    const float *bias, *weight_at;

    __device__ __forceinline__ void prefetch(const ResultTile &) const {}

    __device__ __forceinline__ void finish(const ResultTile &tile, Staged<T> staged) const {
        constexpr int ACROSS = TILE_COLUMNS / PACK, PASS = GROUPED_THREADS / ACROSS;
        const int own_row = threadIdx.x / ACROSS, column = threadIdx.x % ACROSS * PACK;
        if (column >= tile.columns) return;
        if (bias) {
            const Floats own =
                load_floats(bias + tile.expert * terms.cols + tile.column + column, tile.columns - column);
#pragma unroll 1
            for (int row = own_row; row < tile.rows; row += PASS) {
                const Floats sum = unpack(staged.pack_at(row, column)) + own * weight_at[tile.row + row];
                store_aligned_pack(staged.at(row, column), to_pack<T>(sum));
            }
        }
        Pack<T> packs[TILE_ROWS / PASS];
#pragma unroll
        for (int i = 0; i < TILE_ROWS / PASS; i++) packs[i] = staged.pack_at(own_row + i * PASS, column);
        T *destination = element_at<T>(terms, tile.row + own_row, tile.column + column);
#pragma unroll
        for (int i = 0; i < TILE_ROWS / PASS; i++, destination += PASS * terms.stride) {
            if (i * PASS < tile.rows - own_row) store_aligned_pack(destination, packs[i]);
        }
    }
};

/* Adds the tile to an fp32 gradient, or overwrites it. With few pairs an expert this is most of the work, so a warp
 * moves whole rows, many at a time. */
struct AddToGradient {
    using Sum = float;
    Matrix gradient;
    bool aligned; /* its rows are whole 16-byte vectors */
    bool overwrite;

    __device__ __forceinline__ void prefetch(const ResultTile &tile) const {
        if (!overwrite) prefetch_tile<float>(gradient, tile, tile.column);
    }

    __device__ __forceinline__ void finish(const ResultTile &tile, Staged<float> staged) const {
        constexpr int VECTOR = 4, PASS = GROUPED_THREADS * VECTOR / TILE_COLUMNS, IN_FLIGHT = 16;
        if (!aligned || tile.rows % (PASS * IN_FLIGHT) != 0) return finish_any(tile, staged);
        const int column = threadIdx.x * VECTOR % TILE_COLUMNS;
        if (column >= tile.columns) return;
        for (int first = threadIdx.x * VECTOR / TILE_COLUMNS; first < tile.rows; first += PASS * IN_FLIGHT) {
            float4 *vectors =
                reinterpret_cast<float4 *>(element_at<float>(gradient, tile.row + first, tile.column + column));
            const int64_t step = gradient.stride / VECTOR * PASS;
            float4 old[IN_FLIGHT];
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; i++) old[i] = overwrite ? float4{} : __ldcs(vectors + i * step);
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; i++) {
                const float4 sum = *reinterpret_cast<const float4 *>(staged.at(first + i * PASS, column));
                __stcs(vectors + i * step,
                       make_float4(old[i].x + sum.x, old[i].y + sum.y, old[i].z + sum.z, old[i].w + sum.w));
            }
        }
    }

    __device__ __forceinline__ void finish_any(const ResultTile &tile, Staged<float> staged) const {
        const auto fetch = [&](const Place &at) { return overwrite ? Pack<float>{} : load_pack<float>(gradient, at); };
        const auto add = [&](int row, const Place &at, const Pack<float> &old) {
            store_floats<float>(gradient, at, unpack(old) + unpack(staged.pack_at(row, (int)at.column - tile.column)));
        };
        for_own_packs(tile, tile.column, TILE_COLUMNS, gradient.cols, fetch, add);
    }
};
