/* The experts. Each one's pairs are cut into blocks, and a task takes a block from the gather to its terms while it is
 * in the cache. A weight's gradient is cut by rows instead, and each piece walks all its expert's pairs in order. */
#include "kernels/cpu/activation.h"
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/product.h"

enum {
    BLOCK_PAIRS = 256,   /* the most in a block; the expert's weights are packed again for each */
    GRADIENT_ROWS = 256, /* of a piece of a weight's gradient */
};

typedef struct Block {
    int32_t expert, first, count;
} Block;

typedef struct Job {
    const Experts *op;
    int64_t width, inner, fused; /* the columns of x, of the activation and of `hidden` */
    int64_t block_pairs;
    Block *blocks;
    int64_t block_count;
    Matrix terms;              /* [pairs, width], by place: of y, or of dx */
    Matrix weighted, d_hidden; /* backward, by place: w a, and the gradient of `hidden` */
    Multiplier multiplier;
    int64_t packing_floats; /* the start of a task's workspace is the multiplier's */
} Job;

/* With a tile's stride, which keeps the rows from evicting each other. */
static Matrix take_matrix(TileSupply *supply, int64_t rows, int64_t cols) {
    const Tile tile = tile_take(supply, rows, cols);
    return (Matrix){tile.data, rows, cols, tile.stride, DTYPE_F32};
}

static int64_t matrix_floats(int64_t rows, int64_t cols) {
    return round_up(rows * (whole_vectors(cols) + LINE_FLOATS), LINE_FLOATS);
}

static Matrix scratch_matrix(Launch *launch, int64_t rows, int64_t cols) {
    return take_matrix(&(TileSupply){scratch_floats(launch, matrix_floats(rows, cols))}, rows, cols);
}

/* An expert's blocks are of nearly equal size, so that none is a sliver. */
static Job job_new(Launch *launch, const Experts *op) {
    const int64_t pairs = op->x.rows * op->top_k;
    Job job = {op, op->x.cols, op->w2.cols, op->w1.rows / op->experts, min_i64(BLOCK_PAIRS, pairs)};
    job.multiplier = multiplier_for(launch->device, pairs / op->experts, job.inner, job.width);
    job.packing_floats = multiply_alone_floats(job.multiplier, max_i64(job.block_pairs, max_i64(job.width, job.fused)));
    job.blocks = scratch_take(launch, (size_t)(pairs / BLOCK_PAIRS + op->experts) * sizeof(Block));
    job.terms = scratch_matrix(launch, pairs, job.width);
    for (int32_t e = 0; e < op->experts && !launch->measuring; e++) {
        const int32_t end = op->starts[e + 1];
        for (int32_t first = op->starts[e]; first < end;) {
            const int32_t count = (int32_t)ceil_div(end - first, ceil_div(end - first, BLOCK_PAIRS));
            job.blocks[job.block_count++] = (Block){e, first, count};
            first += count;
        }
    }
    return job;
}

static TileSupply supply_of(const Job *job, const Task *task) {
    return (TileSupply){task->workspace + job->packing_floats};
}

static void multiply(const Job *job, const Task *task, Matmul product) {
    multiply_alone(job->multiplier, &product, task->workspace);
}

/* The rows of `by_token` for `count` places from `first`, side by side. */
static Matrix gather(const Experts *op, Matrix by_token, int64_t first, int64_t count, TileSupply *supply) {
    const Matrix rows = take_matrix(supply, count, by_token.cols);
    for (int64_t i = 0; i < count; i++) {
        const float *source = float_row(by_token, op->pair_at[first + i] / op->top_k);
        row_copy(float_row(rows, i), source, rows.cols);
    }
    return rows;
}

static float weight_at(const Experts *op, int64_t place) {
    return op->weights[op->pair_at[place]];
}

/* A vector of activations, and their derivatives by the gate (or the only input) and by `up`. */
typedef struct Units {
    Vec value, by_gate, by_up;
} Units;

SPECIALISED Units units_at(const Experts *op, const float *hidden, int64_t j) {
    const int64_t inner = op->w2.cols;
    const float limit = clamp_or_infinity(op->clamp);
    const Vec gate = vec_load_part(hidden + j, inner - j);
    const Activated f = vec_activate(op->function, vec_min(gate, vec_splat(limit)));
    const Vec slope = vec_keep(~(gate > limit), f.slope);
    if (!op->gated) return (Units){f.value, slope};
    const Vec raw = vec_load_part(hidden + inner + j, inner - j), up = vec_clamp(raw, -limit, limit);
    return (Units){f.value * up, slope * up, vec_keep(raw == up, f.value)};
}

static void forward_block(const void *arguments, const Task *task) {
    const Job *job = arguments;
    const Experts *op = job->op;
    const Block block = job->blocks[task->index];
    const int64_t inner = job->inner;
    TileSupply supply = supply_of(job, task);
    const Matrix x = gather(op, op->x, block.first, block.count, &supply);
    const Matrix weighted = take_matrix(&supply, block.count, inner);
    const Matrix hidden = op->hidden.data ? matrix_rows(op->hidden, block.first, block.count)
                                          : take_matrix(&supply, block.count, job->fused);
    multiply(job, task, (Matmul){x, matrix_in_stack(op->w1, op->experts, block.expert), hidden, .transpose_b = true});
    for (int64_t i = 0; op->b1 && i < block.count; i++) {
        row_add(float_row(hidden, i), op->b1 + block.expert * job->fused, 1, job->fused);
    }
    if (!op->y.data) return;

    for (int64_t i = 0; i < block.count; i++) {
        const float weight = weight_at(op, block.first + i);
        for (int64_t j = 0; j < inner; j += LANES) {
            vec_store_part(float_row(weighted, i) + j, weight * units_at(op, float_row(hidden, i), j).value, inner - j);
        }
    }
    const Matrix terms = matrix_rows(job->terms, block.first, block.count);
    multiply(job, task,
             (Matmul){weighted, matrix_in_stack(op->w2, op->experts, block.expert), terms, .transpose_b = true});
    for (int64_t i = 0; op->b2 && i < block.count; i++) {
        row_add(float_row(terms, i), op->b2 + block.expert * job->width, weight_at(op, block.first + i), job->width);
    }
}

static void sum_terms(Launch *launch, const Job *job, Matrix base, Matrix total) {
    cpu_sum_pairs(launch,
                  &(SumPairs){job->op->top_k, job->op->place_of, .terms = job->terms, .base = base, .y = total});
}

void cpu_experts(Launch *launch, const Experts *op) {
    const Job job = job_new(launch, op);
    const int64_t rows = job.block_pairs;
    const Work blocks = {.items = job.block_count,
                         .workspace = job.packing_floats + matrix_floats(rows, job.width) +
                                      matrix_floats(rows, job.inner) + matrix_floats(rows, job.fused)};
    run_tasks(launch, blocks, forward_block, &job);
    if (op->y.data) sum_terms(launch, &job, op->base, op->y);
}

/* The place's row of `weighted` holds u = w2^T dy, and is left holding w a. Returns u . a. */
static float activation_backward(const Job *job, int64_t place) {
    const Experts *op = job->op;
    const float weight = weight_at(op, place), *hidden = float_row(op->hidden, place);
    float *weighted = float_row(job->weighted, place), *d_hidden = float_row(job->d_hidden, place);
    Vec product = {0};
    for (int64_t j = 0; j < job->inner; j += LANES) {
        const int64_t left = job->inner - j;
        const Units units = units_at(op, hidden, j);
        const Vec u = vec_load_part(weighted + j, left);
        product += u * units.value;
        vec_store_part(weighted + j, weight * units.value, left);
        vec_store_part(d_hidden + j, weight * u * units.by_gate, left);
        if (op->gated) vec_store_part(d_hidden + job->inner + j, weight * u * units.by_up, left);
    }
    return vec_sum(product);
}

static void backward_block(const void *arguments, const Task *task) {
    const Job *job = arguments;
    const Experts *op = job->op;
    const Block block = job->blocks[task->index];
    TileSupply supply = supply_of(job, task);
    const Matrix dy = gather(op, op->dy, block.first, block.count, &supply);
    multiply(job, task,
             (Matmul){dy, matrix_in_stack(op->w2, op->experts, block.expert),
                      matrix_rows(job->weighted, block.first, block.count)});
    for (int64_t i = 0; i < block.count; i++) {
        float d_weight = activation_backward(job, block.first + i);
        if (op->b2) d_weight += row_dot(float_row(dy, i), op->b2 + block.expert * job->width, job->width);
        op->d_weights[op->pair_at[block.first + i]] = d_weight;
    }
    multiply(job, task,
             (Matmul){matrix_rows(job->d_hidden, block.first, block.count),
                      matrix_in_stack(op->w1, op->experts, block.expert),
                      matrix_rows(job->terms, block.first, block.count)});
}

/* Rows from `row` of one expert's d_w1 and d_b1. */
static void first_gradient(const Job *job, int64_t row, Block block, const Task *task) {
    TileSupply supply = supply_of(job, task);
    const Experts *op = job->op;
    const int64_t rows = min_i64(GRADIENT_ROWS, job->fused - row);
    const Matrix d_hidden = matrix_columns(matrix_rows(job->d_hidden, block.first, block.count), row, rows);
    for (int64_t i = 0; op->d_b1 && i < block.count; i++) {
        row_add(op->d_b1 + block.expert * job->fused + row, float_row(d_hidden, i), 1, rows);
    }
    if (!op->d_w1.data) return;
    const Matrix x = gather(op, op->x, block.first, block.count, &supply);
    const Matrix gradient = matrix_rows(op->d_w1, block.expert * job->fused + row, rows);
    multiply(job, task, (Matmul){d_hidden, x, gradient, .transpose_a = true, .accumulate = true});
}

/* Rows from `row` of one expert's d_w2 and d_b2. */
static void second_gradient(const Job *job, int64_t row, Block block, const Task *task) {
    TileSupply supply = supply_of(job, task);
    const Experts *op = job->op;
    const int64_t rows = min_i64(GRADIENT_ROWS, job->width - row);
    const Matrix dy = gather(op, matrix_columns(op->dy, row, rows), block.first, block.count, &supply);
    for (int64_t i = 0; op->d_b2 && i < block.count; i++) {
        row_add(op->d_b2 + block.expert * job->width + row, float_row(dy, i), weight_at(op, block.first + i), rows);
    }
    if (!op->d_w2.data) return;
    const Matrix weighted = matrix_rows(job->weighted, block.first, block.count);
    const Matrix gradient = matrix_rows(op->d_w2, block.expert * job->width + row, rows);
    multiply(job, task, (Matmul){dy, weighted, gradient, .transpose_a = true, .accumulate = true});
}

static int64_t pieces_per_expert(const Job *job) {
    return ceil_div(job->fused, GRADIENT_ROWS) + ceil_div(job->width, GRADIENT_ROWS);
}

/* Rows from `row` of one expert's part of `gradient`, which may be absent. */
static void clear_piece(const Experts *op, Matrix gradient, int64_t expert, int64_t row) {
    if (!gradient.data) return;
    const Matrix own = matrix_in_stack(gradient, op->experts, expert);
    for (int64_t r = row; r < min_i64(row + GRADIENT_ROWS, own.rows); r++) row_clear(float_row(own, r), own.cols);
}

static void gradient_piece(const void *arguments, const Task *task) {
    const Job *job = arguments;
    const int64_t expert = task->index / pieces_per_expert(job), piece = task->index % pieces_per_expert(job);
    const int64_t first_pieces = ceil_div(job->fused, GRADIENT_ROWS);
    const bool of_first = piece < first_pieces;
    const int64_t row = (of_first ? piece : piece - first_pieces) * GRADIENT_ROWS;
    if (job->op->overwrite) clear_piece(job->op, of_first ? job->op->d_w1 : job->op->d_w2, expert, row);
    for (int64_t b = 0; b < job->block_count; b++) {
        const Block block = job->blocks[b];
        if (block.expert != expert) continue;
        (of_first ? first_gradient : second_gradient)(job, row, block, task);
    }
}

void cpu_experts_backward(Launch *launch, const Experts *op) {
    Job job = job_new(launch, op);
    job.weighted = scratch_matrix(launch, job.terms.rows, job.inner);
    job.d_hidden = scratch_matrix(launch, job.terms.rows, job.fused);
    const int64_t workspace = job.packing_floats + matrix_floats(job.block_pairs, job.width);
    if (!launch->measuring) row_clear(op->d_weights, job.terms.rows);
    run_tasks(launch, (Work){.items = job.block_count, .workspace = workspace}, backward_block, &job);
    run_tasks(launch, (Work){.items = op->experts * pieces_per_expert(&job), .workspace = workspace}, gradient_piece,
              &job);
    sum_terms(launch, &job, (Matrix){0}, op->dx);
}
