/* Dense products. The shape alone cuts one into pieces, and each piece is one single-threaded call of the library. */
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/dots.h"
#include "kernels/cpu/sgemm.h"
#include "kernels/cpu/tile.h"

enum {
    ENOUGH_PIECES = 16,
    LONGEST_SIDE = 512,   /* of a piece. Operands are copied again for each piece, so small ones cost more. */
    LEAST_WORK = 1 << 18, /* multiplications */
    ROW_MULTIPLE = 8,
    COLUMN_MULTIPLE = 16,
    STAGE_DEPTH = 192,
    LEAST_STAGED_ROWS = 48, /* fewer do not repay a copy of b */
};

typedef struct Cut {
    const Matmul *op;
    int64_t inner;
    int64_t rows, cols, depth; /* of one piece */
    int64_t row_pieces, col_pieces, layers;
    float *later_layers; /* [layers - 1, c.rows, c.cols]: where the inner dimension is cut, the other partial sums */
    bool rows_apart;
} Cut;

static int64_t halved(int64_t size, int64_t multiple) {
    return round_up(ceil_div(size, 2), multiple);
}

static Cut cut_product(const Matmul *op) {
    const int64_t inner = op->transpose_a ? op->a.rows : op->a.cols;
    Cut cut = {op, inner, max_i64(1, op->c.rows), max_i64(1, op->c.cols), max_i64(1, inner)};
    for (;;) {
        cut.row_pieces = ceil_div(op->c.rows, cut.rows);
        cut.col_pieces = ceil_div(op->c.cols, cut.cols);
        cut.layers = max_i64(1, ceil_div(inner, cut.depth));
        /* A few rows take as long as reading the weights does. */
        const int64_t work = max_i64(cut.rows, ROW_MULTIPLE) * cut.cols * cut.depth;
        const int64_t side = max_i64(cut.rows, cut.cols);
        const bool too_few = cut.row_pieces * cut.col_pieces * cut.layers < ENOUGH_PIECES && work >= 2L * LEAST_WORK;
        if (!too_few && side <= LONGEST_SIDE) return cut;

        /* Only gradients, whose sums over tokens or words can be very long, are cut along the inner dimension. */
        if (too_few && !op->transpose_b && cut.depth > 4 * side) {
            cut.depth = halved(cut.depth, ROW_MULTIPLE);
        } else if (side <= COLUMN_MULTIPLE) {
            return cut;
        } else if (cut.rows >= cut.cols) {
            cut.rows = halved(cut.rows, ROW_MULTIPLE);
        } else {
            cut.cols = halved(cut.cols, COLUMN_MULTIPLE);
        }
    }
}

/* Part of op(m), as it is stored. */
static Matrix submatrix(Matrix m, bool transposed, int64_t row, int64_t rows, int64_t col, int64_t cols) {
    if (transposed) return matrix_columns(matrix_rows(m, col, cols), row, rows);
    return matrix_columns(matrix_rows(m, row, rows), col, cols);
}

static Matrix layer_output(const Cut *cut, int64_t layer) {
    const Matrix c = cut->op->c;
    if (layer == 0) return c;
    return matrix_dense(cut->later_layers + (layer - 1) * c.rows * c.cols, c.rows, c.cols, DTYPE_F32);
}

/* Where an operand's inner dimension runs down its rows, the library walks them in place, and rows that lie far apart
 * evict each other from the cache: a weight's gradient can lose half its speed. So such operands are staged, a stretch
 * of the inner dimension at a time. */
typedef struct Stage {
    Tile a, b; /* [rows, STAGE_DEPTH], [STAGE_DEPTH, cols] */
} Stage;

static bool is_staged(const Cut *cut) {
    return !cut->op->transpose_b && cut->rows >= LEAST_STAGED_ROWS;
}

static Stage stage_take(TileSupply *supply, const Cut *cut) {
    Stage stage;
    stage.a = tile_take(supply, cut->rows, STAGE_DEPTH);
    stage.b = tile_take(supply, STAGE_DEPTH, cut->cols);
    return stage;
}

static void multiply_staged(const Matmul *piece, Stage stage) {
    const int64_t rows = piece->c.rows, cols = piece->c.cols, inner = piece->b.rows;
    for (int64_t first = 0; first < inner; first += STAGE_DEPTH) {
        const int64_t depth = min_i64(STAGE_DEPTH, inner - first);
        Matrix a = submatrix(piece->a, piece->transpose_a, 0, rows, first, depth);
        if (piece->transpose_a) {
            tile_transpose(stage.a, matrix_tile(a, 0, 0), depth, rows);
            a = (Matrix){stage.a.data, rows, depth, stage.a.stride, DTYPE_F32};
        }
        tile_load(stage.b, matrix_tile(piece->b, first, 0), depth, cols, depth);
        const Matrix b = {stage.b.data, depth, cols, stage.b.stride, DTYPE_F32};
        sgemm(&(Matmul){a, b, piece->c, .accumulate = piece->accumulate || first > 0});
    }
}

static void multiply_piece(const void *arguments, const Task *task) {
    const Cut *cut = arguments;
    const Matmul *op = cut->op;
    const int64_t row = task->index % cut->row_pieces * cut->rows;
    const int64_t col = task->index / cut->row_pieces % cut->col_pieces * cut->cols;
    const int64_t layer = task->index / cut->row_pieces / cut->col_pieces;
    const int64_t rows = min_i64(cut->rows, op->c.rows - row), cols = min_i64(cut->cols, op->c.cols - col);
    const int64_t depth = min_i64(cut->depth, cut->inner - layer * cut->depth);

    Matmul piece = *op;
    piece.a = submatrix(op->a, op->transpose_a, row, rows, layer * cut->depth, depth);
    piece.b = submatrix(op->b, op->transpose_b, layer * cut->depth, depth, col, cols);
    piece.c = submatrix(layer_output(cut, layer), false, row, rows, col, cols);
    piece.accumulate = op->accumulate && layer == 0;
    if (depth == 0) {
        for (int64_t i = 0; !piece.accumulate && i < rows; i++) row_clear(float_row(piece.c, i), cols);
    } else if (is_staged(cut)) {
        multiply_staged(&piece, stage_take(&(TileSupply){task->workspace}, cut));
    } else {
        multiply_rows(&piece, cut->rows_apart);
    }
    if (!op->bias || layer > 0) return;
    for (int64_t i = 0; i < rows; i++) row_add(float_row(piece.c, i), op->bias + col, 1, cols);
}

static void add_layers(const void *arguments, const Task *task) {
    const Cut *cut = arguments;
    const Matrix c = cut->op->c;
    for (int64_t layer = 1; layer < cut->layers; layer++) {
        const Matrix part = layer_output(cut, layer);
        for (int64_t i = task->first; i < task->end; i++) row_add(float_row(c, i), float_row(part, i), 1, c.cols);
    }
}

static void mix_in_addend(const void *arguments, const Task *task) {
    const Matmul *op = arguments;
    for (int64_t i = task->first; i < task->end; i++) {
        float *c = float_row(op->c, i);
        row_scale(c, c, op->product_factor, op->c.cols);
        row_add(c, float_row(op->addend, i), op->addend_factor, op->c.cols);
    }
}

static void multiply(Launch *launch, const Matmul *op) {
    Cut cut = cut_product(op);
    cut.rows_apart = launch->device->rows_apart;
    cut.later_layers = scratch_floats(launch, (cut.layers - 1) * op->c.rows * op->c.cols);
    TileSupply measure = {0};
    if (is_staged(&cut)) stage_take(&measure, &cut);
    const Work pieces = {.items = cut.row_pieces * cut.col_pieces * cut.layers, .workspace = measure.used};
    run_tasks(launch, pieces, multiply_piece, &cut);
    if (cut.layers > 1) run_tasks(launch, work_on_rows(op->c.rows, op->c.cols * cut.layers), add_layers, &cut);
    if (op->addend.data) run_tasks(launch, work_on_rows(op->c.rows, op->c.cols), mix_in_addend, op);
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

static void sum_rows(const void *arguments, const Task *task) {
    const ColumnSum *op = arguments;
    for (int64_t t = task->first; t < task->end; t++) row_add(task->sums[0], float_row(op->x, t), 1, op->x.cols);
}

void cpu_column_sum(Launch *launch, const ColumnSum *op) {
    Work work = work_on_rows(op->x.rows, op->x.cols);
    work.sums[0] = (WorkSum){op->sums, op->x.cols};
    run_tasks(launch, work, sum_rows, op);
}
