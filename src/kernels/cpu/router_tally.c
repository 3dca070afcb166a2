/* A task tallies a block of one row's tokens, and then each row's blocks are added in order. */
#include "kernels/cpu/router.h"

enum { TALLY_BLOCK = 128 }; /* tokens of one row, whose sums are one task's */

typedef struct TallyParts {
    const RouterTally *op;
    int64_t blocks_per_row;
    Matrix parts; /* a tally for each block */
} TallyParts;

static void tally_token(const RouterTally *op, const float *z, float *sums, float *p) {
    const int64_t experts = op->logits.cols;
    float *extras = sums + 2 * experts;
    rankable(p, z, NULL, experts);
    for (int j = 0; j < op->top_k; j++) sums[take_best(p, experts)] += 1;
    const float log_sum = softmax(p, z, experts);
    if (op->score != SCORE_SOFTMAX) {
        score_row(op->score, p, z, experts);
        row_scale(p, p, 1 / (row_sum(p, experts) + SCORE_EPSILON), experts);
    }
    row_add(sums + experts, p, 1, experts);
    Vec entropy = {0};
    for (int64_t e = 0; e < experts; e += LANES) {
        const Vec share = vec_load_part(p + e, experts - e);
        entropy -= vec_keep(share > 0, share * vec_log(share));
    }
    extras[TALLY_TOKENS] += 1;
    extras[TALLY_Z_LOSS] += log_sum * log_sum;
    extras[TALLY_ENTROPY] += vec_sum(entropy);
}

static void tally_block(const void *arguments, const Task *task) {
    const TallyParts *all = arguments;
    const RouterTally *op = all->op;
    const int64_t row_start = task->index / all->blocks_per_row * op->row_tokens;
    const int64_t first = row_start + task->index % all->blocks_per_row * TALLY_BLOCK;
    float *sums = float_row(all->parts, task->index);
    row_clear(sums, all->parts.cols);
    for (int64_t t = first; t < min_i64(first + TALLY_BLOCK, row_start + op->row_tokens); t++) {
        if (op->is_real[t]) tally_token(op, float_row(op->logits, t), sums, task->workspace);
    }
}

static void add_blocks(const void *arguments, const Task *task) {
    const TallyParts *all = arguments;
    float *sums = float_row(all->op->tally, task->index);
    row_clear(sums, all->parts.cols);
    for (int64_t block = 0; block < all->blocks_per_row; block++) {
        row_add(sums, float_row(all->parts, task->index * all->blocks_per_row + block), 1, all->parts.cols);
    }
}

void cpu_router_tally(Launch *launch, const RouterTally *op) {
    TallyParts all = {op, ceil_div(op->row_tokens, TALLY_BLOCK)};
    const int64_t blocks = op->tally.rows * all.blocks_per_row;
    all.parts = matrix_dense(scratch_floats(launch, blocks * op->tally.cols), blocks, op->tally.cols, DTYPE_F32);
    run_tasks(launch, (Work){.items = blocks, .workspace = op->logits.cols}, tally_block, &all);
    run_tasks(launch, (Work){.items = op->tally.rows}, add_blocks, &all);
}
