#include "kernels/cpu/tile.h"

/* A block of c stays in registers while a's elements are broadcast against b's rows. Nothing is packed, which is what
 * a library spends its time on at these sizes. */
#if defined(__AVX512F__) || defined(__aarch64__)
enum { BLOCK_ROWS = 6, BLOCK_VECTORS = 4 }; /* 32 registers */
#else
enum { BLOCK_ROWS = 6, BLOCK_VECTORS = 2 }; /* 16 registers */
#endif

enum { ROWS_AHEAD = 8 }; /* the processor does not foresee short rows that lie far apart */

typedef struct Band {
    float *c;
    const float *a, *b;
    int64_t c_stride, b_stride, a_row_step, a_depth_step;
    int64_t cols, depth;
    bool accumulate;
} Band;

SPECIALISED void multiply_block(const Band *band, int64_t col, int rows, int vectors) {
    Vec sums[BLOCK_ROWS][BLOCK_VECTORS];
    const int64_t c_stride = band->c_stride, a_row_step = band->a_row_step;
    const bool accumulate = band->accumulate;
    const float *a = band->a, *b = band->b + col;
    float *c = band->c + col;
#pragma GCC unroll 8
    for (int64_t i = 0; i < rows; i++) {
#pragma GCC unroll 4
        for (int64_t j = 0; j < vectors; j++)
            sums[i][j] = accumulate ? vec_load(c + i * c_stride + j * LANES) : (Vec){0};
    }
    for (int64_t k = band->depth; k > 0; k--, a += band->a_depth_step, b += band->b_stride) {
#pragma GCC unroll 8
        for (int64_t i = 0; i < rows; i++) {
#pragma GCC unroll 4
            for (int64_t j = 0; j < vectors; j++) sums[i][j] += a[i * a_row_step] * vec_load(b + j * LANES);
        }
    }
#pragma GCC unroll 8
    for (int64_t i = 0; i < rows; i++) {
#pragma GCC unroll 4
        for (int64_t j = 0; j < vectors; j++) vec_store(c + i * c_stride + j * LANES, sums[i][j]);
    }
}

SPECIALISED void multiply_band(const Band *band, int rows) {
    const int64_t vectors = band->cols / LANES;
    int64_t done = 0;
    for (; done + BLOCK_VECTORS <= vectors; done += BLOCK_VECTORS)
        multiply_block(band, done * LANES, rows, BLOCK_VECTORS);
    if (BLOCK_VECTORS > 2 && done + 2 <= vectors) {
        multiply_block(band, done * LANES, rows, 2);
        done += 2;
    }
    if (done < vectors) multiply_block(band, done * LANES, rows, 1);
}

static int band_rows(int64_t left) {
    if (left >= BLOCK_ROWS && left != 8) return BLOCK_ROWS;
    return left >= 4 ? 4 : 1;
}

void tile_multiply(const TileProduct *p) {
    Band band = {.c_stride = p->c.stride,
                 .b_stride = p->b.stride,
                 .a_row_step = p->transpose_a ? 1 : p->a.stride,
                 .a_depth_step = p->transpose_a ? p->a.stride : 1,
                 .accumulate = p->accumulate};
    for (int64_t row = 0; row < p->rows;) {
        const int rows = band_rows(p->rows - row);
        const int64_t first = p->triangle == UPPER_A ? row : 0;
        band.depth = (p->triangle == LOWER_A ? min_i64(p->depth, row + rows) : p->depth) - first;
        band.cols = p->triangle == LOWER_C ? min_i64(p->cols, round_up(row + rows, 2L * LANES)) : p->cols;
        band.c = tile_row(p->c, row);
        band.a = p->a.data + row * band.a_row_step + first * band.a_depth_step;
        band.b = tile_row(p->b, first);
        if (rows == BLOCK_ROWS) {
            multiply_band(&band, BLOCK_ROWS);
        } else if (rows == 4) {
            multiply_band(&band, 4);
        } else {
            multiply_band(&band, 1);
        }
        row += rows;
    }
}

static void transpose_elements(Tile destination, Tile source, int64_t rows, int64_t cols) {
    for (int64_t i = 0; i < rows; i++) {
        for (int64_t j = 0; j < cols; j++) tile_row(destination, j)[i] = tile_row(source, i)[j];
    }
}

/* In bands that fill whole cache lines of the destination, while the source's next band is fetched. */
void tile_transpose(Tile destination, Tile source, int64_t rows, int64_t cols) {
    const int64_t quad_rows = rows - rows % 4, quad_cols = cols - cols % 4;
    for (int64_t band = 0; band < quad_rows; band += LINE_FLOATS) {
        const int64_t end = min_i64(quad_rows, band + LINE_FLOATS);
        for (int64_t j = 0; j < quad_cols; j += 4) {
            for (int64_t i = band; i < end; i += 4) {
                __builtin_prefetch(tile_row(source, i + LINE_FLOATS + j / 4 % 4) + j);
                transpose_quads(tile_at(destination, j, i), tile_at(source, i, j));
            }
        }
    }
    transpose_elements(tile_at(destination, quad_cols, 0), tile_at(source, 0, quad_cols), quad_rows, cols - quad_cols);
    transpose_elements(tile_at(destination, 0, quad_rows), tile_at(source, quad_rows, 0), rows - quad_rows, cols);
}

void tile_load(Tile destination, Tile source, int64_t rows, int64_t cols, int64_t padded_rows) {
    for (int64_t i = 0; i < rows; i++) {
        for (int64_t j = 0; j < cols; j += LANES) {
            __builtin_prefetch(tile_row(source, i + ROWS_AHEAD) + j);
            vec_store(tile_row(destination, i) + j, vec_load_part(tile_row(source, i) + j, cols - j));
        }
    }
    for (int64_t i = rows; i < padded_rows; i++) row_clear(tile_row(destination, i), whole_vectors(cols));
}

void tile_store(Tile destination, Tile source, int64_t rows, int64_t cols) {
    for (int64_t i = 0; i < rows; i++) {
        for (int64_t j = 0; j < cols; j += LANES) {
            vec_store_part(tile_row(destination, i) + j, vec_load(tile_row(source, i) + j), cols - j);
        }
    }
}
