/* Winograd's inner product (1968), for processors whose adders stand idle beside their multipliers:
 *     a0 b0 + a1 b1 = (a0 + b1) (a1 + b0) - a0 a1 - b0 b1
 * The last two terms belong to one line each, and are summed while packing. Half of the terms are paired so, which
 * saves a quarter of the multiplications; with more, loads become the bound.
 * A sum of unlike sizes would lose the smaller one's digits, so each line is first brought near size 1 by a power of
 * two. The error is then a few roundings of |row| |column|, where a plain product's is of the sum of |a b|. */
#include <float.h>

#include "kernels/cpu/panels.h"

#if defined(__AVX512F__)
enum { ROWS = 12, STRIP_LINES = 288 };
#else
enum { ROWS = 4, STRIP_LINES = 256 };
#endif

enum {
    VECTORS = 2,
    COLS = VECTORS * LANES,
    GROUP = 4,        /* depths, which fill whole vectors in a panel of either width */
    STEP = 4 * GROUP, /* the first group is paired with the second; the other two are plain */
    MANTISSA_BITS = FLT_MANT_DIG - 1,
    EXPONENT_OF_ONE = FLT_MAX_EXP - 1,
};

/* After a panel's elements come these, for each line. */
enum { OWN_PRODUCTS, SIZES, FLOATS_PER_LINE };

typedef int32_t QuadBits __attribute__((vector_size(sizeof(Quad))));

/* A number for each place in a group: [GROUP, width]. */
typedef union Group {
    Vec vectors[GROUP * VECTORS];
    Quad quads[GROUP * COLS / 4];
} Group;

/* Over the group's depths, for four lines. */
SPECIALISED Quad group_sum(const Group *group, int64_t quad, int64_t width) {
    const Quad *q = group->quads + quad;
    return (q[0] + q[width / 4]) + (q[2 * width / 4] + q[3 * width / 4]);
}

/* A line's size is the geometric mean of its largest and its mean magnitude: near its root mean square, with nothing
 * squared that could overflow. A line of zeros has size 0, so that its products are exactly 0. */
SPECIALISED void measure_lines(const float *panel, int64_t depth, int64_t width, float *sizes, Group *inverses) {
    const int64_t vectors = GROUP * width / LANES;
    const float share = 1 / (float)depth;
    Group largest, mean;
#pragma GCC unroll 8
    for (int64_t j = 0; j < vectors; j++) largest.vectors[j] = mean.vectors[j] = (Vec){0};
    for (int64_t k = 0; k < depth; k += GROUP) {
#pragma GCC unroll 8
        for (int64_t j = 0; j < vectors; j++) {
            const Vec magnitude = (Vec)((VecMask)vec_load(panel + k * width + j * LANES) & INT32_MAX);
            largest.vectors[j] = vec_max(magnitude, largest.vectors[j]);
            mean.vectors[j] += magnitude * share;
        }
    }
    for (int64_t quad = 0; quad < width / 4; quad++) {
        const QuadBits high = (QuadBits)group_sum(&largest, quad, width) >> MANTISSA_BITS & UINT8_MAX;
        const QuadBits low = (QuadBits)group_sum(&mean, quad, width) >> MANTISSA_BITS & UINT8_MAX;
        QuadBits exponent = (high + low) / 2 - 1; /* `high` is of GROUP maxima */
        exponent &= exponent > 0;
        exponent += (exponent == 2 * EXPONENT_OF_ONE) - (exponent == 0); /* it and its inverse are normal numbers */
        const QuadBits size = (exponent << MANTISSA_BITS) & (high > 0);
        memcpy(sizes + 4 * quad, &size, sizeof size);
        for (int64_t k = 0; k < GROUP; k++)
            inverses->quads[k * width / 4 + quad] = (Quad)((2 * EXPONENT_OF_ONE - exponent) << MANTISSA_BITS);
    }
}

SPECIALISED void prepare_panel(float *panel, int64_t depth, int64_t width) {
    const int64_t vectors = GROUP * width / LANES;
    float *by_line = panel + depth * width;
    Group inverses, own;
    measure_lines(panel, depth, width, by_line + SIZES * width, &inverses);
#pragma GCC unroll 8
    for (int64_t j = 0; j < vectors; j++) own.vectors[j] = (Vec){0};
    for (int64_t k = 0; k < depth; k += STEP) {
#pragma GCC unroll 8
        for (int64_t j = 0; j < vectors; j++) {
            Vec scaled[STEP / GROUP];
#pragma GCC unroll 4
            for (int64_t g = 0; g < STEP / GROUP; g++) {
                float *place = panel + (k + g * GROUP) * width + j * LANES;
                scaled[g] = vec_load(place) * inverses.vectors[j];
                vec_store(place, scaled[g]);
            }
            own.vectors[j] += scaled[0] * scaled[1];
        }
    }
    for (int64_t quad = 0; quad < width / 4; quad++) {
        const Quad sum = group_sum(&own, quad, width);
        memcpy(by_line + OWN_PRODUCTS * width + 4 * quad, &sum, sizeof sum);
    }
}

SPECIALISED void pack_side(float *panels, const Lines *lines, int64_t width) {
    pack_floats(&paired_method, panels, lines, width);
    const int64_t floats = panel_floats(&paired_method, lines->side, lines->depth);
    for (int64_t p = 0; p * width < lines->count; p++)
        prepare_panel(panels + p * floats, round_up(lines->depth, STEP), width);
}

static void pack(float *panels, const Lines *lines) {
    if (lines->side == SIDE_A) {
        pack_side(panels, lines, ROWS);
    } else {
        pack_side(panels, lines, COLS);
    }
}

SPECIALISED void add_pairs(Vec *sums, const float *a0, const float *b0) {
    const float *a1 = a0 + (int64_t)GROUP * ROWS, *b1 = b0 + (int64_t)GROUP * COLS;
#pragma GCC unroll 12
    for (int64_t i = 0; i < ROWS; i++) {
#pragma GCC unroll 2
        for (int64_t j = 0; j < VECTORS; j++)
            add_product(&sums[i * VECTORS + j], a0[i] + vec_load(b1 + j * LANES), a1[i] + vec_load(b0 + j * LANES));
    }
}

static void multiply(const PanelProduct *p) {
    fetch_for_product(p, ROWS, COLS);
    Vec sums[ROWS * VECTORS];
#pragma GCC unroll 32
    for (int i = 0; i < ROWS * VECTORS; i++) sums[i] = (Vec){0};
    const float *a = p->panels[SIDE_A], *b = p->panels[SIDE_B];
    for (int64_t left = p->depth; left > 0; left -= STEP, a += (int64_t)STEP * ROWS, b += (int64_t)STEP * COLS) {
#pragma GCC unroll 4
        for (int64_t k = 0; k < GROUP; k++) {
            add_pairs(sums, a + k * ROWS, b + k * COLS);
            add_outer_product(sums, a + (k + 2L * GROUP) * ROWS, b + (k + 2L * GROUP) * COLS, ROWS, VECTORS);
            add_outer_product(sums, a + (k + 3L * GROUP) * ROWS, b + (k + 3L * GROUP) * COLS, ROWS, VECTORS);
        }
    }
    const Tile c = p->c;
    const bool accumulate = p->accumulate;
#pragma GCC unroll 32
    for (int64_t i = 0; i < (int64_t)ROWS * VECTORS; i++) {
        const int64_t row = i / VECTORS, col = i % VECTORS * LANES;
        const Vec sum =
            sums[i] - (a[(int64_t)OWN_PRODUCTS * ROWS + row] + vec_load(b + (int64_t)OWN_PRODUCTS * COLS + col));
        const Vec size = a[(int64_t)SIZES * ROWS + row] * vec_load(b + (int64_t)SIZES * COLS + col);
        float *place = tile_row(c, row) + col;
        vec_store(place, accumulate ? vec_load(place) + sum * size : sum * size);
    }
}

const Method paired_method = {
    .widths = {ROWS, COLS},
    .depth_step = STEP,
    .most_depth = 192, /* a panel of b fills less than half of the first cache */
    .strip_lines = STRIP_LINES,
    .element_bytes = sizeof(float),
    .floats_per_line = FLOATS_PER_LINE,
    .pack = pack,
    .multiply = multiply,
};
