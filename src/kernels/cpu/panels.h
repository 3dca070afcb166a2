/* fp32 panels, which are [padded depth, width], and the plain sums over them. A width is a multiple of 4. */
#pragma once

#include "kernels/cpu/method.h"

enum { DEPTHS_AHEAD = 12 };

/* What the quick copies leave: the last depths, or all of a panel that has too few lines. */
static inline void pack_edge(Tile panel, const Lines *lines, int64_t first_line, int64_t k, int64_t padded_depth) {
    const int64_t count = min_i64(panel.stride, lines->count - first_line);
    row_clear(tile_row(panel, k), (padded_depth - k) * panel.stride);
    for (; k < lines->depth; k++) {
        for (int64_t i = 0; i < count; i++) tile_row(panel, k)[i] = *line_element(lines, first_line + i, k);
    }
}

/* Each row of `panels` is a panel. */
SPECIALISED void pack_rows(Tile panels, Tile source, int64_t count, int64_t depth, int64_t width) {
    for (int64_t line = 0; line < count * width; line += 4) {
        const Tile panel = {tile_row(panels, line / width) + line % width, width};
        for (int64_t k = 0; k < depth; k += 4) {
            __builtin_prefetch(tile_row(source, line + 8 + k / 4 % 4) + k);
            transpose_quads(tile_at(panel, k, 0), tile_at(source, line, k));
        }
    }
}

SPECIALISED void pack_columns(Tile panels, Tile source, int64_t count, int64_t depth, int64_t width) {
    for (int64_t k = 0; k < depth; k += 4) {
        for (int64_t p = 0; p < count; p++) {
            for (int64_t j = 0; j < width; j += 4)
                __builtin_prefetch(tile_row(source, k + DEPTHS_AHEAD + (p * width + j) / 4 % 4) + p * width + j);
#pragma GCC unroll 4
            for (int64_t i = k; i < k + 4; i++)
                memcpy(tile_row(panels, p) + i * width, tile_row(source, i) + p * width, (size_t)width * sizeof(float));
        }
    }
}

SPECIALISED void pack_floats(const Method *method, float *memory, const Lines *lines, int64_t width) {
    const Tile panels = {memory, panel_floats(method, lines->side, lines->depth)};
    const Tile source = {(float *)lines->data, lines->stride};
    const int64_t whole_panels = lines->count / width, quick_depth = lines->depth - lines->depth % 4;
    const int64_t padded_depth = round_up(lines->depth, method->depth_step);
    if (lines->along_memory) {
        pack_rows(panels, source, whole_panels, quick_depth, width);
    } else {
        pack_columns(panels, source, whole_panels, quick_depth, width);
    }
    for (int64_t p = 0; p * width < lines->count; p++) {
        const int64_t done = p < whole_panels ? quick_depth : 0;
        if (done < padded_depth) pack_edge((Tile){tile_row(panels, p), width}, lines, p * width, done, padded_depth);
    }
}

/* Left to itself, gcc moves the sums from register to register, and runs out of them. */
SPECIALISED void add_product(Vec *sum, Vec x, Vec y) {
#if defined(__FMA__)
    __asm__("vfmadd231ps %2, %1, %0" : "+v"(*sum) : "v"(x), "v"(y));
#else
    *sum += x * y;
#endif
}

/* sums[rows, vectors] += a b^T, for one depth of two panels. */
SPECIALISED void add_outer_product(Vec *sums, const float *a, const float *b, int64_t rows, int64_t vectors) {
#pragma GCC unroll 12
    for (int64_t i = 0; i < rows; i++) {
#pragma GCC unroll 4
        for (int64_t j = 0; j < vectors; j++)
            add_product(&sums[i * vectors + j], vec_splat(a[i]), vec_load(b + j * LANES));
    }
}
