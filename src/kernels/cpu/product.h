/* Matrix products by any method. Stretches of the inner dimension depend on its length alone and are added in order,
 * so the rows and columns may be divided in any way without changing a bit. */
#pragma once

#include "kernels/cpu/method.h"
#include "kernels/kernels.h"

/* How the products of one kernel are made. */
typedef struct Multiplier {
    const Method *method;
    bool by_dots; /* those of the form a b^T are left to dots.h */
} Multiplier;

/* For products that are usually about [rows, depth] by [depth, cols]. */
Multiplier multiplier_for(const Device *device, int64_t rows, int64_t cols, int64_t depth) PER_ISA(multiplier_for);

static inline bool goes_by_dots(Multiplier multiplier, const Matmul *op) {
    return multiplier.by_dots && op->transpose_b && !op->transpose_a;
}

/* The product, without bias or addend, on the calling thread. The workspace is for sizes up to `longest`. */
void multiply_alone(Multiplier multiplier, const Matmul *op, float *workspace) PER_ISA(multiply_alone);
int64_t multiply_alone_floats(Multiplier multiplier, int64_t longest) PER_ISA(multiply_alone_floats);

/* The same on all threads, for an inner dimension that is not empty. */
void multiply_together(Launch *launch, const Method *method, const Matmul *op) PER_ISA(multiply_together);

/* A product's operands. The one with fewer lines is packed once and `shared`; the other passes it in strips. */
typedef struct Operands {
    Lines shared, passing;
    int64_t stretch; /* of the inner dimension, at a time */
} Operands;

Operands operands_of(const Method *method, const Matmul *op) PER_ISA(operands_of);

/* Some of the shared lines, and some of the inner dimension. */
static inline Operands operands_part(Operands o, int64_t first, int64_t count, int64_t k, int64_t depth) {
    return (Operands){lines_part(o.shared, first, count, k, depth), lines_part(o.passing, 0, o.passing.count, k, depth),
                      o.stretch};
}

static inline int64_t packed_floats(const Method *method, Side side, int64_t count, int64_t depth) {
    return ceil_div(count, method->widths[side]) * panel_floats(method, side, depth);
}

/* One stretch of a strip, packed. It lies in the second cache. */
typedef struct Strip {
    Lines lines;
    const float *panels;
    Tile c; /* from its first line, and the first of the shared lines */
    bool accumulate;
} Strip;

/* The shared lines that meet a strip at one time: enough to repay bringing each of its panels into the first cache. */
static inline int64_t turn_lines(const Method *method, Side side) {
    return round_up(16, method->widths[side]);
}

/* Multiplies all of the strip by one turn's shared lines, from line `first` of `count`, while fetching the next's. */
void multiply_strip(const Method *method, const Strip *strip, const float *shared_panels, int64_t first, int64_t count)
    PER_ISA(multiply_strip);

/* Where a line of the passing operand, which is on `side`, meets one of the shared. */
static inline Tile meeting_place(Tile c, Side side, int64_t passing, int64_t shared) {
    return side == SIDE_A ? tile_at(c, passing, shared) : tile_at(c, shared, passing);
}
