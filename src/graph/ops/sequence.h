/* For an operation of several kernels. They run one after another, so they take turns in the same scratch. */
#pragma once

#include "kernels/kernels.h"

typedef struct Sequence {
    Launch start;  /* each kernel's scratch follows what this has taken */
    Launch *whole; /* learns the most that any of them takes */
} Sequence;

/* The operation must have taken all of its own scratch. */
static inline Sequence sequence_start(Launch *launch) {
    return (Sequence){.start = *launch, .whole = launch};
}

static inline void note_scratch(const Sequence *sequence, const Launch *done) {
    if (done->scratch_used > sequence->whole->scratch_used) sequence->whole->scratch_used = done->scratch_used;
}

/* `kernel` is a member of Kernels; the rest points to its operands. */
#define LAUNCH_IN_TURN(sequence, kernel, ...)                                                                          \
    do {                                                                                                               \
        Launch turn = (sequence)->start;                                                                               \
        turn.device->kernels->kernel(&turn, __VA_ARGS__);                                                              \
        note_scratch(sequence, &turn);                                                                                 \
    } while (0)

/* Does nothing if the result is absent. */
static inline void multiply(const Sequence *sequence, const Matmul *product) {
    if (product->c.data) LAUNCH_IN_TURN(sequence, matmul, product);
}

/* y = a + b, where an absent matrix counts as 0. */
static inline void add_in_turn(const Sequence *sequence, Matrix y, Matrix a, Matrix b) {
    LAUNCH_IN_TURN(sequence, combine, &(Combine){a, b, y, .scale = 1});
}

static inline void copy_in_turn(const Sequence *sequence, Matrix to, Matrix from) {
    add_in_turn(sequence, to, from, (Matrix){0});
}

static inline void clear_in_turn(const Sequence *sequence, Matrix y) {
    copy_in_turn(sequence, y, (Matrix){0});
}

static inline size_t dense_bytes(Matrix m) {
    return (size_t)(m.rows * m.cols) * dtype_size(m.dtype);
}

static inline Matrix scratch_matrix(Launch *launch, int64_t rows, int64_t cols, DType dtype) {
    return matrix_dense(scratch_take(launch, (size_t)(rows * cols) * dtype_size(dtype)), rows, cols, dtype);
}
