/* Dense products of any size. The large ones are product_together.c's. */
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/product.h"

enum {
    LEAST_WORK = 1 << 18, /* multiplications that are worth a task */
    DOTS_ROWS = 256,
    DOTS_PIECES = 32,
};

/* Pieces that need nothing of each other: a small product whole, or one that goes by dots in blocks. */
typedef struct Pieces {
    const Matmul *op;
    Multiplier multiplier;
    int64_t rows, cols; /* of one */
} Pieces;

static void multiply_piece(const void *arguments, const Task *task) {
    const Pieces *pieces = arguments;
    Matmul piece = *pieces->op;
    if (goes_by_dots(pieces->multiplier, &piece)) {
        const int64_t across = ceil_div(piece.c.cols, pieces->cols);
        const int64_t row = task->index / across * pieces->rows, col = task->index % across * pieces->cols;
        piece.a = matrix_rows(piece.a, row, min_i64(pieces->rows, piece.c.rows - row));
        piece.b = matrix_rows(piece.b, col, min_i64(pieces->cols, piece.c.cols - col));
        piece.c = matrix_columns(matrix_rows(piece.c, row, piece.a.rows), col, piece.b.rows);
    }
    multiply_alone(pieces->multiplier, &piece, task->workspace);
}

static void multiply_in_pieces(Launch *launch, Multiplier multiplier, const Matmul *op, int64_t depth) {
    const Matrix c = op->c;
    Pieces pieces = {op, multiplier, c.rows, c.cols};
    Work work = {0};
    if (goes_by_dots(multiplier, op)) {
        pieces.rows = min_i64(c.rows, DOTS_ROWS);
        /* A few rows take as long as reading the weights does. */
        const int64_t least_cols = ceil_div(LEAST_WORK, max_i64(pieces.rows, 8) * depth);
        pieces.cols = round_up(max_i64(least_cols, ceil_div(c.cols, DOTS_PIECES)), LINE_FLOATS);
    } else {
        work.workspace = multiply_alone_floats(multiplier, max_i64(depth, max_i64(c.rows, c.cols)));
    }
    work.items = ceil_div(c.rows, pieces.rows) * ceil_div(c.cols, pieces.cols);
    run_tasks(launch, work, multiply_piece, &pieces);
}

static void clear_rows(const void *arguments, const Task *task) {
    const Matmul *op = arguments;
    for (int64_t i = task->first; i < task->end; i++) row_clear(float_row(op->c, i), op->c.cols);
}

static void add_bias_or_addend(const void *arguments, const Task *task) {
    const Matmul *op = arguments;
    for (int64_t i = task->first; i < task->end; i++) {
        float *c = float_row(op->c, i);
        if (op->bias) {
            row_add(c, op->bias, 1, op->c.cols);
        } else {
            row_scale(c, c, op->product_factor, op->c.cols);
            row_add(c, float_row(op->addend, i), op->addend_factor, op->c.cols);
        }
    }
}

static void multiply(Launch *launch, const Matmul *op) {
    const int64_t rows = op->c.rows, cols = op->c.cols, depth = op->transpose_a ? op->a.rows : op->a.cols;
    if (rows == 0 || cols == 0) return;
    const Multiplier multiplier = multiplier_for(launch->device, rows, cols, depth);
    if (depth == 0) {
        if (!op->accumulate) run_tasks(launch, work_on_rows(rows, cols), clear_rows, op);
    } else if (goes_by_dots(multiplier, op) || rows * cols * depth < 4L * LEAST_WORK) {
        multiply_in_pieces(launch, multiplier, op, depth);
    } else {
        multiply_together(launch, multiplier.method, op);
    }
    if (op->bias || op->addend.data) run_tasks(launch, work_on_rows(rows, cols), add_bias_or_addend, op);
}

void cpu_matmul(Launch *launch, const Matmul *op) {
    REQUIRE(op->a.dtype == DTYPE_F32 && op->b.dtype == DTYPE_F32 && op->c.dtype == DTYPE_F32);
    const size_t scratch_before = launch->scratch_used;
    for (int i = 0; i <= op->further; i++) {
        const Matmul one = matmul_in_stack(*op, i);
        launch->scratch_used = scratch_before;
        multiply(launch, &one);
    }
}
