/* Each element is a dot product with vectors along the inner dimension, summed in one order whatever block it falls
 * in. Neither operand is packed, so a decoding step reads each weight once, in the order of memory. */
#include "kernels/cpu/dots.h"

#if defined(__AVX512F__) || defined(__aarch64__)
enum { BLOCK_ROWS = 6, BLOCK_COLS = 4 }; /* 32 registers */
#else
enum { BLOCK_ROWS = 3, BLOCK_COLS = 4 }; /* 16 registers */
#endif

enum { PANEL_FLOATS = 1 << 16 }; /* so much of `a` stays in the second cache while all of `b` passes */

typedef struct Block {
    const float *a, *b[BLOCK_COLS];
    float *c;
    int64_t a_stride, c_stride, depth, cols;
    bool accumulate;
} Block;

SPECIALISED void add_products(const Block *block, int rows, int64_t k, int64_t left, Vec sums[][BLOCK_COLS]) {
    Vec a[BLOCK_ROWS];
#pragma GCC unroll 8
    for (int i = 0; i < rows; i++) a[i] = vec_load_part(block->a + i * block->a_stride + k, left);
#pragma GCC unroll 4
    for (int j = 0; j < BLOCK_COLS; j++) {
        const Vec b = vec_load_part(block->b[j] + k, left);
#pragma GCC unroll 8
        for (int i = 0; i < rows; i++) sums[i][j] += a[i] * b;
    }
}

/* Not inlined, so that every row's sums meet the same instructions. */
__attribute__((noinline)) static void store_sums(const Block *block, int rows, Vec sums[][BLOCK_COLS]) {
    for (int i = 0; i < rows; i++) {
        float *c = block->c + i * block->c_stride;
        for (int j = 0; j < block->cols; j++) c[j] = vec_sum(sums[i][j]) + (block->accumulate ? c[j] : 0);
    }
}

SPECIALISED void multiply_block(const Block *block, int rows) {
    Vec sums[BLOCK_ROWS][BLOCK_COLS], totals[BLOCK_ROWS][BLOCK_COLS];
#pragma GCC unroll 32
    for (int i = 0; i < rows * BLOCK_COLS; i++) sums[i / BLOCK_COLS][i % BLOCK_COLS] = (Vec){0};
    int64_t k = 0;
    for (; k + LANES <= block->depth; k += LANES) add_products(block, rows, k, LANES, sums);
    if (k < block->depth) add_products(block, rows, k, block->depth - k, sums);
#pragma GCC unroll 32
    for (int i = 0; i < rows * BLOCK_COLS; i++)
        totals[i / BLOCK_COLS][i % BLOCK_COLS] = sums[i / BLOCK_COLS][i % BLOCK_COLS];
    store_sums(block, rows, totals);
}

/* Rows [first, end) of c, from column `col`. A block at the edge repeats the last row of b, and drops those sums. */
static void multiply_columns(const Matmul *p, int64_t first, int64_t end, int64_t col) {
    Block block = {.a_stride = p->a.stride,
                   .c_stride = p->c.stride,
                   .depth = p->a.cols,
                   .cols = min_i64(BLOCK_COLS, p->c.cols - col),
                   .accumulate = p->accumulate};
    for (int j = 0; j < BLOCK_COLS; j++) block.b[j] = matrix_row(p->b, min_i64(col + j, p->c.cols - 1));
    for (int64_t row = first; row < end;) {
        block.a = matrix_row(p->a, row);
        block.c = (float *)matrix_row(p->c, row) + col;
        if (end - row >= BLOCK_ROWS) {
            multiply_block(&block, BLOCK_ROWS);
            row += BLOCK_ROWS;
        } else if (end - row >= 2) {
            multiply_block(&block, 2);
            row += 2;
        } else {
            multiply_block(&block, 1);
            row++;
        }
    }
}

void multiply_by_dots(const Matmul *p) {
    REQUIRE(p->transpose_b && !p->transpose_a);
    const int64_t panel = round_up(ceil_div(PANEL_FLOATS, max_i64(p->a.cols, 1)), BLOCK_ROWS);
    for (int64_t first = 0; first < p->c.rows; first += panel) {
        for (int64_t col = 0; col < p->c.cols; col += BLOCK_COLS)
            multiply_columns(p, first, min_i64(first + panel, p->c.rows), col);
    }
}
