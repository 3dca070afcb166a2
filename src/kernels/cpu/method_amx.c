/* fp32 products on Intel's matrix unit, which sums products of bytes exactly. Each line is scaled so that its largest
 * element just fits 24 bits, and rounded to integers of three signed digits, 2^16 x0 + 2^8 x1 + x2. Of the nine
 * products of digits all but x2 y2 are summed. The error is that one rounding: 2^-24 of the line's largest, for each
 * element.
 * A panel is [depth / STEP, DIGITS] tiles, and then each line's size. A tile's 32-bit word holds four depths of one
 * line, 16 apart from k on; a tile of `a` has a row for each line, and one of `b` a row for each k. */
#include "kernels/cpu/method.h"

#if defined(__AVX512F__)

#include <immintrin.h>

enum {
    SIDE = 16, /* of a tile, in words */
    TILE_FLOATS = SIDE * SIDE,
    STEP = 4 * SIDE,
    DIGITS = 3,
    STEP_FLOATS = DIGITS * TILE_FLOATS,
    LARGEST_INTEGER = 0x7f7f00, /* three signed digits reach 0x7f7f7f */
    DIGIT_OFFSETS = 0x808080,
};

#if defined(__clang__)
#define INTERLEAVE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define INTERLEAVE(a, b, ...) __builtin_shuffle(a, b, (VecMask){__VA_ARGS__})
#endif

SPECIALISED void transpose(Vec rows[SIDE]) {
#pragma GCC unroll 4
    for (int round = 0; round < 4; round++) {
        Vec mixed[SIDE];
#pragma GCC unroll 8
        for (int64_t i = 0; i < SIDE / 2; i++) {
            const Vec x = rows[i], y = rows[i + SIDE / 2];
            mixed[2 * i] = INTERLEAVE(x, y, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            mixed[2 * i + 1] = INTERLEAVE(x, y, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
        }
#pragma GCC unroll 16
        for (int i = 0; i < SIDE; i++) rows[i] = mixed[i];
    }
}

/* SIDE lines from `line` and SIDE depths from `k`, turned as their tile is, with zeros beyond the edges. */
static void load_square(Vec square[SIDE], const Lines *lines, int64_t line, int64_t k) {
    const bool along = lines->along_memory;
    const int64_t rows = along ? lines->count - line : lines->depth - k;
    const int64_t cols = along ? lines->depth - k : lines->count - line, stride = lines->stride;
    const float *source = line_element(lines, line, k);
    Vec loaded[SIDE];
    if (rows >= SIDE && cols >= SIDE) {
#pragma GCC unroll 16
        for (int64_t i = 0; i < SIDE; i++, source += stride) {
            loaded[i] = vec_load(source);
        }
    } else {
#pragma GCC unroll 16
        for (int64_t i = 0; i < SIDE; i++, source += stride)
            loaded[i] = i < rows && cols > 0 ? vec_load_part(source, cols) : (Vec){0};
    }
    if (along != (lines->side == SIDE_A)) transpose(loaded);
#pragma GCC unroll 16
    for (int i = 0; i < SIDE; i++) square[i] = loaded[i];
}

static inline Vec larger_magnitude(Vec largest, Vec x) {
    return (Vec)_mm512_max_epi32((__m512i)largest, (__m512i)((VecMask)x & INT32_MAX)); /* as an integer, NaN wins */
}

static Vec largest_of_rows(const Lines *lines, int64_t first) {
    Vec largest[SIDE], all = {0};
    for (int64_t i = 0; i < SIDE; i++) {
        const float *row = line_element(lines, first + i, 0);
        Vec own = {0};
        for (int64_t k = 0; first + i < lines->count && k < lines->depth; k += LANES) {
            __builtin_prefetch(row + SIDE * lines->stride + k, 0, 2);
            own = larger_magnitude(own, vec_load_part(row + k, lines->depth - k));
        }
        largest[i] = own;
    }
    transpose(largest);
    for (int i = 0; i < SIDE; i++) all = larger_magnitude(all, largest[i]);
    return all;
}

static void largest_of_columns(Tile largest, const Lines *lines) {
    for (int64_t p = 0; p * SIDE < lines->count; p++) vec_store(tile_row(largest, p), (Vec){0});
    for (int64_t k = 0; k < lines->depth; k += SIDE) {
        for (int64_t line = 0; line < lines->count; line += SIDE) {
            Vec own = vec_load(tile_row(largest, line / SIDE));
            const float *source = line_element(lines, line, k);
            for (int64_t i = min_i64(SIDE, lines->depth - k); i > 0; i--, source += lines->stride) {
                __builtin_prefetch(source + 2L * SIDE * lines->stride, 0, 2);
                own = larger_magnitude(own, vec_load_part(source, lines->count - line));
            }
            vec_store(tile_row(largest, line / SIDE), own);
        }
    }
}

static inline VecBits blend(uint32_t mask, VecBits if_set, VecBits otherwise) {
    return (if_set & mask) | (otherwise & ~mask);
}

/* A digit in each of the low three bytes. */
static inline VecBits signed_digits(Vec x) {
    return ((VecBits)_mm512_cvtps_epi32(x) + DIGIT_OFFSETS) ^ DIGIT_OFFSETS;
}

/* `sizes` holds the lines' largest magnitudes, and is left holding what a first digit of 1 is worth. */
static void pack_panel(float *panel, float *sizes, const Lines *lines, int64_t line) {
    const Vec factors = (float)LARGEST_INTEGER / vec_max(vec_load(sizes), vec_splat(0x1p-104F)); /* never infinite */
    vec_store(sizes, 0x1p16F / factors);
    for (int64_t k = 0; k < lines->depth; k += STEP, panel += STEP_FLOATS) {
        Vec squares[4][SIDE];
        for (int64_t j = 0; j < 4; j++) load_square(squares[j], lines, line, k + j * SIDE);
        for (int64_t i = 0; i < SIDE; i++) {
            const Vec factor = lines->side == SIDE_A ? vec_splat(factors[i]) : factors;
            VecBits q[4];
#pragma GCC unroll 4
            for (int j = 0; j < 4; j++) q[j] = signed_digits(squares[j][i] * factor);
            const VecBits even0 = blend(0x00ff00ff, q[0], q[1] << 8), even1 = blend(0x00ff00ff, q[2], q[3] << 8);
            const VecBits odd0 = blend(0x00ff00ff, q[0] >> 8, q[1]), odd1 = blend(0x00ff00ff, q[2] >> 8, q[3]);
            vec_store(panel + i * SIDE, (Vec)blend(0xffff, even0 >> 16, even1));
            vec_store(panel + i * SIDE + TILE_FLOATS, (Vec)blend(0xffff, odd0, odd1 << 16));
            vec_store(panel + i * SIDE + 2L * TILE_FLOATS, (Vec)blend(0xffff, even0, even1 << 16));
        }
    }
}

static void pack(float *panels, const Lines *lines) {
    const int64_t floats = panel_floats(&amx_method, lines->side, lines->depth);
    const Tile sizes = {panels + floats - SIDE, floats};
    if (!lines->along_memory) largest_of_columns(sizes, lines);
    for (int64_t p = 0; p * SIDE < lines->count; p++) {
        if (lines->along_memory) vec_store(tile_row(sizes, p), largest_of_rows(lines, p * SIDE));
        pack_panel(panels + p * floats, tile_row(sizes, p), lines, p * SIDE);
    }
}

/* The instructions name their registers, so these cannot be functions. */
#define TILE_LOAD(tile, memory)                                                                                        \
    __asm__ volatile("tileloadd (%0,%1,1), %%tmm" #tile : : "r"(memory), "r"(SIDE * sizeof(float)) : "memory")
#define TILE_STREAM(tile, memory)                                                                                      \
    __asm__ volatile("tileloaddt1 (%0,%1,1), %%tmm" #tile : : "r"(memory), "r"(SIDE * sizeof(float)) : "memory")
#define TILE_STORE(tile, memory)                                                                                       \
    __asm__ volatile("tilestored %%tmm" #tile ", (%0,%1,1)" : : "r"(memory), "r"(SIDE * sizeof(float)) : "memory")
#define TILE_MULTIPLY(c, a, b) __asm__ volatile("tdpbssd %%tmm" #b ", %%tmm" #a ", %%tmm" #c : :)
#define TILE_ZERO(tile) __asm__ volatile("tilezero %%tmm" #tile : :)

static void configure_tiles(void) {
    static const struct {
        uint8_t palette, reserved[15];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    } shapes = {1, {0}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    __asm__ volatile("ldtilecfg %0" : : "m"(shapes));
}

static void release_tiles(void) {
    __asm__ volatile("tilerelease" : :);
}

/* `kept` serves a whole strip from the first cache, so `passing` is loaded with a hint not to evict it. */
#define MULTIPLY_STEP(MULTIPLY, kept, passing)                                                                         \
    do {                                                                                                               \
        TILE_STREAM(4, (passing) + 2L * TILE_FLOATS);                                                                  \
        TILE_LOAD(6, kept);                                                                                            \
        MULTIPLY(2, 4, 6);                                                                                             \
        TILE_LOAD(7, (kept) + TILE_FLOATS);                                                                            \
        MULTIPLY(3, 4, 7);                                                                                             \
        TILE_STREAM(5, (passing) + TILE_FLOATS);                                                                       \
        MULTIPLY(1, 5, 6);                                                                                             \
        TILE_STREAM(4, passing);                                                                                       \
        MULTIPLY(0, 4, 6);                                                                                             \
        TILE_LOAD(6, (kept) + 2L * TILE_FLOATS);                                                                       \
        MULTIPLY(2, 5, 7);                                                                                             \
        MULTIPLY(1, 4, 7);                                                                                             \
        MULTIPLY(2, 4, 6);                                                                                             \
        MULTIPLY(3, 5, 6);                                                                                             \
    } while (0)
#define TILE_MULTIPLY_SWAPPED(c, b, a) TILE_MULTIPLY(c, a, b)

/* Register i + j sums the products of digits i and j. */
static void multiply(const PanelProduct *p) {
    const Tile c = p->c;
    const float *a = p->panels[SIDE_A], *b = p->panels[SIDE_B], *ahead = p->ahead;
    const int64_t ahead_per_step = round_up(ceil_div(p->ahead_floats, ceil_div(p->depth, STEP)), LINE_FLOATS);
    TILE_ZERO(0);
    TILE_ZERO(1);
    TILE_ZERO(2);
    TILE_ZERO(3);
    for (int64_t i = 0; i < SIDE; i++) fetch_into_second_cache(tile_row(c, i), SIDE + 1);
    for (int64_t left = p->depth; left > 0; left -= STEP, a += STEP_FLOATS, b += STEP_FLOATS, ahead += ahead_per_step) {
        if (p->passing == SIDE_A) {
            MULTIPLY_STEP(TILE_MULTIPLY, b, a);
        } else {
            MULTIPLY_STEP(TILE_MULTIPLY_SWAPPED, a, b);
        }
        fetch_into_second_cache(ahead, ahead_per_step);
    }
    VecMask sums[4][SIDE];
    TILE_STORE(0, sums[0]);
    TILE_STORE(1, sums[1]);
    TILE_STORE(3, sums[3]);
    TILE_STORE(2, sums[2]);
    const bool accumulate = p->accumulate;
    for (int64_t i = 0; i < SIDE; i++) {
        Vec sum = __builtin_convertvector(sums[2][i] + (sums[3][i] >> 8), Vec);
        sum = __builtin_convertvector(sums[1][i], Vec) + 0x1p-8F * sum;
        sum = __builtin_convertvector(sums[0][i], Vec) + 0x1p-8F * sum;
        const Vec size = a[i] * vec_load(b);
        vec_store(tile_row(c, i), accumulate ? vec_load(tile_row(c, i)) + sum * size : sum * size);
    }
}

const Method amx_method = {
    .widths = {SIDE, SIDE},
    .depth_step = STEP,
    .most_depth = 512,
    .strip_lines = 256,
    .element_bytes = DIGITS,
    .floats_per_line = 1,
    .pack = pack,
    .multiply = multiply,
    .begin = configure_tiles,
    .end = release_tiles,
};
#endif
