/* Tiles of 16-bit elements in shared memory, and the ways between them, global memory and the fragments of
 * mma_m16n8k16. Nothing here has a barrier: ordering is the caller's. */
#pragma once

#include "kernels/cuda/elements.cuh"
#include "kernels/cuda/reduce.cuh"

/* A part of a matrix in global memory, at any alignment. `rows` and `columns` may be 0 or below. */
template <typename T>
struct Region {
    T *data;
    int64_t stride;
    int rows, columns;

    /* What lies from (row, column) on. */
    __device__ __forceinline__ Region from(int row, int column = 0) const {
        return {data + row * stride + column, stride, rows - row, columns - column};
    }
    __device__ __forceinline__ bool has_whole_packs() const {
        return ((uintptr_t)data / sizeof(T) | (uintptr_t)stride | (uintptr_t)columns) % PACK == 0;
    }
};

template <typename T>
__device__ __forceinline__ Region<T> region_of(const Matrix &m, int64_t row, int rows, int64_t column, int columns) {
    return {element_at<T>(m, row, column), m.stride, rows, columns};
}

/* The threads that share a copy: whole warps. A constant size lets the copy's loop unroll. */
struct Team {
    int rank, size;
};

__device__ __forceinline__ Team whole_block() {
    return {(int)threadIdx.x, (int)blockDim.x};
}

__device__ __forceinline__ Team this_warp() {
    return {(int)(threadIdx.x % WARP), WARP};
}

/* COLUMNS is a multiple of 16; a tile has any multiple of 8 rows, in rows * ROW_BYTES bytes aligned to 128.
 * Each 8 rows are stored panel by panel, and the packs of a panel's row are permuted by the row's number, so that
 * neither a row nor 8 rows of one pack meet a bank twice. With panels of 64, that is wgmma's 128-byte swizzle. */
template <typename T, int COLUMNS>
struct Tile {
    static_assert(sizeof(T) == 2 && COLUMNS % 16 == 0);
    static constexpr int PANEL = COLUMNS % 64 == 0 ? 64 : COLUMNS % 32 == 0 ? 32 : 16;
    static constexpr int ROW_BYTES = 2 * COLUMNS;
    char *data;

    static __device__ __forceinline__ unsigned offset(unsigned row, unsigned column) {
        const unsigned swizzle = row % 8 / (64 / PANEL) * 16;
        return row / 8 * 8 * ROW_BYTES + column / PANEL * 16 * PANEL + row % 8 * 2 * PANEL +
               (column % PANEL * 2 ^ swizzle);
    }
    /* The PACK elements from a multiple of PACK on are consecutive. */
    __device__ __forceinline__ T *at(int row, int column) const {
        return reinterpret_cast<T *>(data + offset(row, column));
    }
    /* at(row + inner_row, column + inner_column), for a 16 x 16 block's corner and a place in it. Constant corners
     * then cost one of four registers and an immediate. */
    __device__ __forceinline__ T *in_block(int row, unsigned column, unsigned inner_row, unsigned inner_column) const {
        const unsigned inner = offset(inner_row, inner_column) ^ column % PANEL * 2;
        return reinterpret_cast<T *>(data + inner + (row * ROW_BYTES + column / PANEL * 16 * PANEL));
    }
    /* The rows from a multiple of 8 on; after a tile's last row, the start of the next tile. */
    __device__ __forceinline__ Tile from(int row) const {
        return {data + row * ROW_BYTES};
    }
};

/* Starts to fill `rows` rows of `tile` from `source`, with zeros beyond its rows and columns. They may be read after
 * cp_async_commit, cp_async_wait and a barrier. */
template <typename T, int COLUMNS>
__device__ __forceinline__ void load_tile(Tile<T, COLUMNS> tile, int rows, const Region<T> &source,
                                          Team team = whole_block()) {
    constexpr int PANEL = Tile<T, COLUMNS>::PANEL, ACROSS = PANEL / PACK;
    if (!source.has_whole_packs()) {
#pragma unroll 1
        for (int i = team.rank; i < rows * (COLUMNS / PACK); i += team.size) {
            const int row = i / (COLUMNS / PACK), column = i % (COLUMNS / PACK) * PACK;
            const Region<T> rest = source.from(row, column);
            store_aligned_pack(tile.at(row, column), load_pack(rest.data, rest.rows > 0 ? rest.columns : 0));
        }
        return;
    }
    const int own_row = (unsigned)team.rank / ACROSS, column = (unsigned)team.rank % ACROSS * PACK;
    const int pass = team.size / ACROSS;
    Region<T> rest = source.from(own_row, column);
    for (int first = 0; first < rows; first += pass, rest = rest.from(pass)) {
        if (first + pass > rows && first + own_row >= rows) break;
        T *destination = pass % 8 == 0 ? tile.from(first).at(own_row, column) : tile.at(first + own_row, column);
#pragma unroll
        for (int panel = 0; panel < COLUMNS; panel += PANEL) {
            cp_async_16(destination + 8 * panel, rest.data + panel, rest.rows > 0 && panel < rest.columns);
        }
    }
}

/* Writes what `destination` has of the tile's first `rows` rows, 16 bytes a thread. */
template <typename T, int COLUMNS>
__device__ __forceinline__ void store_tile(const Region<T> &destination, Tile<T, COLUMNS> tile, int rows,
                                           Team team = whole_block()) {
    constexpr unsigned ACROSS = COLUMNS / PACK;
    const int packs = min(rows, destination.rows) * (int)ACROSS;
#pragma unroll 2
    for (int i = team.rank; i < packs; i += team.size) {
        const int row = i / ACROSS, column = i % ACROSS * PACK;
        const Region<T> rest = destination.from(row, column);
        store_pack(rest.data, load_aligned_pack(tile.at(row, column)), rest.columns);
    }
}

/* A fragment is a warp's 16 x 16 block of an operand of c[m, n] += a[m, k] b[k, n]; m, n and k below are its corner,
 * in multiples of 16. Of b, words 0 and 1 are the first 8 values of n, and words 2 and 3 the rest. */
struct Fragment {
    uint32_t words[4];
};

/* From a tile that holds a[m, k]. */
template <typename T, int COLUMNS>
__device__ __forceinline__ Fragment load_a(Tile<T, COLUMNS> tile, int m, int k) {
    const unsigned lane = threadIdx.x % WARP;
    Fragment a;
    ldmatrix_x4(a.words, tile.in_block(m, k, lane % 16, lane / 16 * 8));
    return a;
}

/* From a tile that holds a as [k, m]. */
template <typename T, int COLUMNS>
__device__ __forceinline__ Fragment load_a_transposed(Tile<T, COLUMNS> tile, int m, int k) {
    const unsigned lane = threadIdx.x % WARP;
    Fragment a;
    ldmatrix_x4_trans(a.words, tile.in_block(k, m, lane % 8 + lane / 16 * 8, lane & 8));
    return a;
}

/* From a tile that holds b as [n, k], like the keys of q k^T. */
template <typename T, int COLUMNS>
__device__ __forceinline__ Fragment load_b(Tile<T, COLUMNS> tile, int n, int k) {
    const unsigned lane = threadIdx.x % WARP;
    Fragment b;
    ldmatrix_x4(b.words, tile.in_block(n, k, lane % 8 + lane / 16 * 8, lane & 8));
    return b;
}

/* From a tile that holds b[k, n], like the values of p v. */
template <typename T, int COLUMNS>
__device__ __forceinline__ Fragment load_b_transposed(Tile<T, COLUMNS> tile, int n, int k) {
    const unsigned lane = threadIdx.x % WARP;
    Fragment b;
    ldmatrix_x4_trans(b.words, tile.in_block(k, n, lane % 16, lane / 16 * 8));
    return b;
}

/* A warp's 16 x 16 block of fp32 sums. Value i of a lane lies at (sum_row(i), sum_column(i)). */
struct Sums {
    static constexpr int VALUES = 8;
    float halves[2][4];
    __device__ __forceinline__ float &operator[](int i) {
        return halves[i / 4][i % 4];
    }
    __device__ __forceinline__ float operator[](int i) const {
        return halves[i / 4][i % 4];
    }
};

__device__ __forceinline__ int sum_row(int i) {
    return (int)(threadIdx.x % WARP / 4) + i / 2 % 2 * 8;
}

__device__ __forceinline__ int sum_column(int i) {
    return (int)(threadIdx.x % 4 * 2) + i / 4 * 8 + i % 2;
}

template <typename T>
__device__ __forceinline__ void multiply_add(Sums &c, const Fragment &a, const Fragment &b) {
    mma_m16n8k16<T>(c.halves[0], a.words, b.words[0], b.words[1]);
    mma_m16n8k16<T>(c.halves[1], a.words, b.words[2], b.words[3]);
}

/* Rounds sums to T, as the a of a further product. */
template <typename T>
__device__ __forceinline__ Fragment to_fragment(const Sums &c) {
    return {{pack_pair<T>(c[0], c[1]), pack_pair<T>(c[2], c[3]), pack_pair<T>(c[4], c[5]), pack_pair<T>(c[6], c[7])}};
}

/* The inverse of load_a. */
template <typename T, int COLUMNS>
__device__ __forceinline__ void store_a(Tile<T, COLUMNS> tile, int m, int k, const Fragment &a) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
        *reinterpret_cast<uint32_t *>(tile.in_block(m, k, sum_row(2 * i), sum_column(2 * i))) = a.words[i];
    }
}
