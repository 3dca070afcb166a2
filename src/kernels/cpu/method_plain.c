/* One multiplication and addition for each term, in the order of the inner dimension. */
#include "kernels/cpu/panels.h"

#if defined(__AVX512F__)
enum { ROWS = 12, VECTORS = 2, MOST_DEPTH = 192, STRIP_LINES = 288 };
#elif defined(__aarch64__)
enum { ROWS = 8, VECTORS = 3, MOST_DEPTH = 256, STRIP_LINES = 144 };
#elif defined(__AVX2__)
enum { ROWS = 4, VECTORS = 3, MOST_DEPTH = 256, STRIP_LINES = 144 };
#else
enum { ROWS = 4, VECTORS = 2, MOST_DEPTH = 256, STRIP_LINES = 144 };
#endif

enum { COLS = VECTORS * LANES };

static void pack(float *panels, const Lines *lines) {
    if (lines->side == SIDE_A) {
        pack_floats(&plain_method, panels, lines, ROWS);
    } else {
        pack_floats(&plain_method, panels, lines, COLS);
    }
}

static void multiply(const PanelProduct *p) {
    fetch_for_product(p, ROWS, COLS);
    Vec sums[ROWS * VECTORS];
#pragma GCC unroll 32
    for (int i = 0; i < ROWS * VECTORS; i++) sums[i] = (Vec){0};
    const float *a = p->panels[SIDE_A], *b = p->panels[SIDE_B];
#pragma GCC unroll 2
    for (int64_t k = p->depth; k > 0; k--, a += ROWS, b += COLS) {
        if (LANES >= 16) { /* the processor's own fetching falls behind */
            __builtin_prefetch(a + 16L * ROWS);
            __builtin_prefetch(b + 12L * COLS);
            __builtin_prefetch(b + 12L * COLS + LANES);
        }
        add_outer_product(sums, a, b, ROWS, VECTORS);
    }
    const Tile c = p->c;
    const bool accumulate = p->accumulate;
#pragma GCC unroll 32
    for (int64_t i = 0; i < (int64_t)ROWS * VECTORS; i++) {
        float *place = tile_row(c, i / VECTORS) + i % VECTORS * LANES;
        vec_store(place, accumulate ? vec_load(place) + sums[i] : sums[i]);
    }
}

const Method plain_method = {
    .widths = {ROWS, COLS},
    .depth_step = 1,
    .most_depth = MOST_DEPTH,
    .strip_lines = STRIP_LINES,
    .element_bytes = sizeof(float),
    .pack = pack,
    .multiply = multiply,
};
