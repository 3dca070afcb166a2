/* What becomes of a product's sums. An epilogue names the type `Sum` in which it wants them.
 *
 * The portable kernel's GROUPED_THREADS threads call `finish` on a staged tile, which has no barrier inside. They may
 * call `prefetch` for it a few microseconds earlier; what is fetched a whole tile ahead has left the cache again.
 *
 * Hopper's kernel goes a pack of the result at a time: `prefetch` AHEAD packs before its turn, `fetch` one before, and
 * then, by whole warps, `apply`. There staged(i) is the pack of sums that lies i columns after the pack's own. */
#pragma once

#include "kernels/cuda/activate.cuh"
#include "kernels/cuda/grouped.cuh"

/* All that an epilogue does with memory at a pack's place. None of it touches a pack beyond the tile, or an absent
 * matrix. Hopper's kernel has its own kind of place, with its own forms of these and of load_pack. */
__device__ __forceinline__ int count_of(const Place &at) {
    return at.count;
}

template <typename T>
__device__ __forceinline__ void store_pack(const Matrix &m, const Place &at, const Pack<T> &pack) {
    if (m.data) store_pack(element_at<T>(m, at.row, at.column), pack, at.count);
}

/* The weight of the pack's place. */
__device__ __forceinline__ float weight_of(const float *weight_at, const Place &at) {
    return at.count > 0 ? weight_at[at.row] : 0.0F;
}

/* For a matrix that has a column for every `width` of the result's. The pack that begins them stores its value. */
__device__ __forceinline__ void store_part(const Matrix &m, const Place &at, int width, float value) {
    if (at.count > 0 && at.column % width == 0) *element_at<float>(m, at.row, at.column / width) = value;
}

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

/* An epilogue's `finish` from its `fetch` and `apply`. `end` is the width of its result. */
template <typename Epilogue, typename T>
__device__ __forceinline__ void apply_to_tile(const Epilogue &e, const ResultTile &tile, int64_t end,
                                              Staged<T> staged) {
    const int column = tile.column >> e.paired();
    const auto fetch = [&](const Place &at) { return e.fetch(at); };
    const auto apply = [&](int row, const Place &at, const typename Epilogue::Fetched &fetched) {
        const auto pack = [&](int skipped) { return staged.pack_at(row, (int)at.column - column + skipped); };
        e.apply(tile.expert, at, pack, fetched);
    };
    for_own_packs(tile, column, TILE_COLUMNS >> e.paired(), end, fetch, apply);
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

    template <typename At>
    __device__ __forceinline__ At up_of(At at) const {
        at.column += (int)weighted.cols;
        return at;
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
    using Fetched = float; /* the weight */
    static constexpr int AHEAD = 1;
    Middle middle;
    const float *bias;

    bool has_aligned_rows() const {
        return rows_aligned(middle.hidden) && middle.hidden.stride < INT32_MAX;
    }
    /* 1 if two columns of sums make one of the result, else 0. */
    __device__ __forceinline__ int paired() const {
        return middle.gated;
    }
    template <typename Part>
    __device__ __forceinline__ void prefetch(const Part &) const {}

    template <typename At>
    __device__ __forceinline__ float fetch(const At &at) const {
        return weight_of(middle.weight_at, at);
    }

    template <typename At>
    __device__ __forceinline__ Floats keep(int expert, const At &at, Pack<T> pack) const {
        if (bias) {
            const float *own = bias + (int64_t)expert * middle.hidden.cols + at.column;
            pack = to_pack<T>(unpack(pack) + load_floats(own, count_of(at)));
        }
        store_pack(middle.hidden, at, pack);
        return unpack(pack);
    }

    template <typename At, typename Packs>
    __device__ __forceinline__ void apply(int expert, const At &at, Packs staged, float weight) const {
        const Floats x = keep(expert, at, staged(0));
        const Floats up = middle.gated ? keep(expert, middle.up_of(at), staged(TILE_COLUMNS / 2)) : Floats{};
        const Floats a = gated_pack<T>(middle.function, middle.clamp, x, middle.gated, up, {}).y;
        store_pack(middle.weighted, at, to_pack<T>(a * weight));
    }

    __device__ __forceinline__ void finish(const ResultTile &tile, Staged<T> staged) const {
        apply_to_tile(*this, tile, middle.weighted.cols, staged);
    }
};

constexpr int DOT_COLUMNS = 64;

/* Of u = dy w2: writes d_hidden, `weighted` if it is present, and each place's u . a in parts of DOT_COLUMNS. */
template <typename T>
struct ActivateRowsBackward {
    using Sum = T;
    struct Fetched {
        Pack<T> x, up;
        float weight;
    };
    static constexpr int AHEAD = 3;
    Middle middle;
    Matrix d_hidden;
    Matrix dots; /* fp32 [places, parts] */

    bool has_aligned_rows() const {
        return rows_aligned(middle.hidden) && middle.hidden.stride < INT32_MAX;
    }
    __device__ __forceinline__ int paired() const {
        return 0;
    }

    __device__ __forceinline__ void prefetch(const ResultTile &tile) const {
        prefetch_tile<T>(middle.hidden, tile, tile.column);
        if (middle.gated) prefetch_tile<T>(middle.hidden, tile, middle.weighted.cols + tile.column);
    }
    template <typename At>
    __device__ __forceinline__ void prefetch(const At &at) const {
        at.template prefetch<T>(middle.hidden);
        if (middle.gated) middle.up_of(at).template prefetch<T>(middle.hidden);
    }

    template <typename At>
    __device__ __forceinline__ Fetched fetch(const At &at) const {
        return {load_pack<T>(middle.hidden, at),
                middle.gated ? load_pack<T>(middle.hidden, middle.up_of(at)) : Pack<T>{},
                weight_of(middle.weight_at, at)};
    }

    template <typename At, typename Packs>
    __device__ __forceinline__ void apply(int, const At &at, Packs staged, const Fetched &kept) const {
        const Floats u = unpack(staged(0));
        const GatedPack f = gated_pack<T>(middle.function, middle.clamp, unpack(kept.x), middle.gated, unpack(kept.up),
                                          u * kept.weight);
        store_pack(d_hidden, at, to_pack<T>(f.dx));
        if (middle.gated) store_pack(d_hidden, middle.up_of(at), to_pack<T>(f.d_up));
        store_pack(middle.weighted, at, to_pack<T>(f.y * kept.weight));

        /* Where a part ends early, u is 0 beyond it. */
        store_part(dots, at, DOT_COLUMNS, warp_sum(total(u * f.y), DOT_COLUMNS / PACK));
    }

    __device__ __forceinline__ void finish(const ResultTile &tile, Staged<T> staged) const {
        apply_to_tile(*this, tile, middle.weighted.cols, staged);
    }
};

/* Writes each place's term, with its weight times the expert's bias if there is one. */
template <typename T>
struct StoreRows {
    using Sum = T;
    struct Fetched {};
    static constexpr int AHEAD = 0;
    Matrix terms; /* its rows are aligned, and have room for whole packs */
    const float *bias, *weight_at;

    bool has_aligned_rows() const {
        return terms.stride < INT32_MAX;
    }
    __device__ __forceinline__ int paired() const {
        return 0;
    }
    template <typename Part>
    __device__ __forceinline__ void prefetch(const Part &) const {}

    template <typename At>
    __device__ __forceinline__ Fetched fetch(const At &) const {
        return {};
    }

    template <typename At, typename Packs>
    __device__ __forceinline__ void apply(int expert, const At &at, Packs staged, Fetched) const {
        Pack<T> pack = staged(0);
        if (bias) {
            const Floats own = load_floats(bias + expert * terms.cols + at.column, count_of(at));
            pack = to_pack<T>(unpack(pack) + own * weight_of(weight_at, at));
        }
        store_pack(terms, at, pack);
    }

    __device__ __forceinline__ void finish(const ResultTile &tile, Staged<T> staged) const {
        if (bias) return apply_to_tile(*this, tile, terms.cols, staged);
        constexpr int ACROSS = TILE_COLUMNS / PACK, PASS = GROUPED_THREADS / ACROSS;
        const int own_row = threadIdx.x / ACROSS, column = threadIdx.x % ACROSS * PACK;
        if (column >= tile.columns) return;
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
