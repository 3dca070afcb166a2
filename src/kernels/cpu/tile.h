/* Small matrices that stay in a core's cache, and their products: what the scans and attention are made of. */
#pragma once

#include "kernels/cpu/rows.h"

enum { LINE_FLOATS = 16 }; /* in a cache line */

/* A matrix without a shape of its own. Unless a function says otherwise, its rows are whole vectors. */
typedef struct Tile {
    float *data;
    int64_t stride;
} Tile;

static inline float *tile_row(Tile tile, int64_t row) {
    return tile.data + row * tile.stride;
}

static inline Tile tile_at(Tile tile, int64_t row, int64_t col) {
    return (Tile){tile_row(tile, row) + col, tile.stride};
}

static inline Tile matrix_tile(Matrix m, int64_t row, int64_t col) {
    return (Tile){(float *)m.data + row * m.stride + col, m.stride};
}

/* Cuts a workspace into tiles. Cutting one without memory measures it. */
typedef struct TileSupply {
    float *memory;
    int64_t used;
} TileSupply;

static inline Tile tile_take(TileSupply *supply, int64_t rows, int64_t cols) {
    /* Rows a multiple of 512 bytes apart would crowd a column into a few sets of the cache. */
    const int64_t stride = whole_vectors(cols) + (cols % 128 == 0 ? LINE_FLOATS : 0);
    const Tile tile = {supply->memory ? supply->memory + supply->used : NULL, stride};
    supply->used += round_up(rows * stride, LINE_FLOATS);
    return tile;
}

/* The part of a product that matters. The rest of a triangular `a` must hold zeros; the rest of a triangular `c` may
 * or may not be written. Both triangles include the diagonal. */
typedef enum Triangle { NO_TRIANGLE, LOWER_A, UPPER_A, LOWER_C } Triangle;

/* c = op(a) b, or c += op(a) b, where c is [rows, cols]. Only `cols` must be whole vectors. Each element is summed in
 * the order of the inner dimension, so its bits depend on nothing but its own row and column. */
typedef struct TileProduct {
    Tile c, a, b;
    int64_t rows, cols, depth;
    bool transpose_a, accumulate;
    Triangle triangle; /* of op(a), or of c */
} TileProduct;

void tile_multiply(const TileProduct *product) PER_ISA(tile_multiply);

#if defined(__clang__)
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
typedef int32_t QuadIndices __attribute__((vector_size(sizeof(Quad))));
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (QuadIndices){__VA_ARGS__})
#endif

/* Of [4, 4]. */
static inline void transpose_quads(Tile destination, Tile source) {
    Quad in[4];
#pragma GCC unroll 4
    for (int i = 0; i < 4; i++) memcpy(&in[i], tile_row(source, i), sizeof(Quad));
    const Quad top_left = SHUFFLE(in[0], in[1], 0, 4, 1, 5), top_right = SHUFFLE(in[0], in[1], 2, 6, 3, 7);
    const Quad low_left = SHUFFLE(in[2], in[3], 0, 4, 1, 5), low_right = SHUFFLE(in[2], in[3], 2, 6, 3, 7);
    const Quad out[4] = {SHUFFLE(top_left, low_left, 0, 1, 4, 5), SHUFFLE(top_left, low_left, 2, 3, 6, 7),
                         SHUFFLE(top_right, low_right, 0, 1, 4, 5), SHUFFLE(top_right, low_right, 2, 3, 6, 7)};
#pragma GCC unroll 4
    for (int i = 0; i < 4; i++) memcpy(tile_row(destination, i), &out[i], sizeof(Quad));
}

/* `source` is [rows, cols], of any size. */
void tile_transpose(Tile destination, Tile source, int64_t rows, int64_t cols) PER_ISA(tile_transpose);

/* Copies [rows, cols] from rows of any length, and pads with zeros to `padded_rows` and to whole vectors. */
void tile_load(Tile destination, Tile source, int64_t rows, int64_t cols, int64_t padded_rows) PER_ISA(tile_load);

/* Copies [rows, cols] to rows of any length. */
void tile_store(Tile destination, Tile source, int64_t rows, int64_t cols) PER_ISA(tile_store);

static inline void tile_clear(Tile tile, int64_t rows, int64_t cols) {
    tile_load(tile, tile, 0, cols, rows);
}
