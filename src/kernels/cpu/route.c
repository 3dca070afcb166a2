/* The router, a token at a time. Choosing k of E costs k passes over the values, which are in the first cache. */
#include "kernels/cpu/cpu.h"

#include <float.h>

/* Out of the running: below every value that `rankable` gives. */
#define TAKEN (-INFINITY)

/* Fills p with softmax(z), and returns log sum exp z. */
static float softmax(float *p, const float *z, int64_t count) {
    const float largest = row_largest(z, count);
    for (int64_t e = 0; e < count; e += LANES) {
        vec_store_part(p + e, vec_exp(vec_load_part(z + e, count - e) - largest), count - e);
    }
    const float sum = row_sum(p, count);
    row_scale(p, p, 1 / sum, count);
    return largest + logf(sum);
}

static Vec vec_sqrt_softplus(Vec z) {
    return vec_sqrt(vec_max(z, (Vec){0}) + vec_log1p(vec_exp(vec_select(z > 0, -z, z))));
}

static void score_row(ScoreFunction function, float *s, const float *z, int64_t count) {
    if (function == SCORE_SOFTMAX) {
        softmax(s, z, count);
        return;
    }
    for (int64_t e = 0; e < count; e += LANES) {
        const Vec logits = vec_load_part(z + e, count - e);
        vec_store_part(s + e, function == SCORE_SIGMOID ? vec_sigmoid(logits) : vec_sqrt_softplus(logits), count - e);
    }
}

/* dz += what ds, the gradient of the scores s, gives their logits */
static void score_row_backward(ScoreFunction function, float *dz, const float *ds, const float *s, const float *z,
                               int64_t count) {
    const float mean = function == SCORE_SOFTMAX ? row_dot(s, ds, count) : 0;
    for (int64_t e = 0; e < count; e += LANES) {
        const int64_t left = count - e;
        const Vec logits = vec_load_part(z + e, left), scores = vec_load_part(s + e, left);
        Vec slope = scores;
        if (function == SCORE_SIGMOID) slope *= vec_sigmoid(-logits);
        if (function == SCORE_SQRT_SOFTPLUS) slope = vec_keep(scores > 0, vec_sigmoid(logits) / (2.0F * scores));
        vec_add_to_part(dz + e, slope * (vec_load_part(ds + e, left) - mean), left);
    }
}

/* Replaces `gradient`, that of s / (sum of s + epsilon), by that of s. */
static void share_backward(float *gradient, const float *s, int64_t count) {
    const float inverse = 1 / (row_sum(s, count) + SCORE_EPSILON), mean = row_dot(s, gradient, count) * inverse;
    for (int64_t e = 0; e < count; e++) gradient[e] = (gradient[e] - mean) * inverse;
}

/* values = x + bias, with NaN and minus infinity raised to the lowest number. They may be the same. */
static void rankable(float *values, const float *x, const float *bias, int64_t count) {
    for (int64_t e = 0; e < count; e += LANES) {
        Vec value = vec_load_part(x + e, count - e);
        if (bias) value += vec_load_part(bias + e, count - e);
        vec_store_part(values + e, vec_select(value > -FLT_MAX, value, vec_splat(-FLT_MAX)), count - e);
    }
}

/* Marks the first of the largest values as TAKEN, and returns its index. */
static int32_t take_best(float *values, int64_t count) {
    const float largest = row_largest(values, count);
    int32_t best = 0;
    while (values[best] != largest) best++;
    values[best] = TAKEN;
    return best;
}

/* `spare` has room for 2 E floats. */
static void drop_groups(const Route *op, float *values, float *spare) {
    const int64_t experts = op->logits.cols, size = experts / op->groups;
    float *worth = spare, *members = spare + op->groups;
    for (int g = 0; g < op->groups; g++) {
        memcpy(members, values + g * size, (size_t)size * sizeof(float));
        worth[g] = 0;
        for (int j = 0; j < op->group_experts; j++) worth[g] += values[g * size + take_best(members, size)];
    }
    rankable(worth, worth, NULL, op->groups);
    for (int j = 0; j < op->groups_kept; j++) take_best(worth, op->groups);
    for (int g = 0; g < op->groups; g++) {
        for (int64_t e = g * size; worth[g] != TAKEN && e < (g + 1) * size; e++) values[e] = TAKEN;
    }
}

static bool is_chosen_softmax(const Route *op) {
    return op->score == SCORE_SOFTMAX && op->normalise;
}

/* `spare` has room for 3 E floats. */
static void choose(const Route *op, int64_t t, const float *basis, float *spare) {
    const int64_t experts = op->logits.cols;
    int32_t *chosen = op->chosen + t * op->top_k;
    const int32_t *given = op->replayed.data ? matrix_row(op->replayed, t) : NULL;
    if (op->table.data) given = matrix_row(op->table, op->ids[t]);
    if (given && given[0] != NO_EXPERT) {
        memcpy(chosen, given, (size_t)op->top_k * sizeof *chosen);
        return;
    }
    rankable(spare, basis, op->bias, experts);
    if (op->groups > 0) drop_groups(op, spare, spare + experts);
    for (int j = 0; j < op->top_k; j++) chosen[j] = take_best(spare, experts);
}

static void gather_chosen(const Route *op, int64_t t, float *picked, const float *all) {
    for (int j = 0; j < op->top_k; j++) picked[j] = all[op->chosen[t * op->top_k + j]];
}

static void route_token(const Route *op, int64_t t, float *workspace) {
    const int64_t experts = op->logits.cols, k = op->top_k;
    const float *z = float_row(op->logits, t);
    float *s = workspace, *weights = op->weights + t * k;
    if (!is_chosen_softmax(op)) score_row(op->score, s, z, experts);
    const float *basis = is_chosen_softmax(op) ? z : s;
    choose(op, t, basis, s + experts);
    gather_chosen(op, t, weights, basis);
    if (is_chosen_softmax(op)) softmax(weights, weights, k);
    row_scale(weights, weights, op->normalise ? op->scale / (row_sum(weights, k) + SCORE_EPSILON) : op->scale, k);
}

static void route_rows(const void *arguments, const Task *task) {
    const Route *op = arguments;
    for (int64_t t = task->first; t < task->end; t++) {
        if (op->is_real[t]) {
            route_token(op, t, task->workspace);
            continue;
        }
        for (int j = 0; j < op->top_k; j++) op->chosen[t * op->top_k + j] = NO_EXPERT;
        row_clear(op->weights + t * op->top_k, op->top_k);
    }
}

static Work route_work(const Route *op) {
    Work work = work_on_rows(op->logits.rows, op->logits.cols * op->top_k);
    work.workspace = 4 * op->logits.cols + 2L * op->top_k;
    return work;
}

void cpu_route(Launch *launch, const Route *op) {
    run_tasks(launch, route_work(op), route_rows, op);
}

static void route_token_backward(const Route *op, int64_t t, float *dz, float *workspace) {
    const int64_t experts = op->logits.cols, k = op->top_k;
    const float *z = float_row(op->logits, t);
    const int32_t *chosen = op->chosen + t * k;
    float *s = workspace, *ds = s + experts, *picked = ds + experts, *gradient = picked + k;
    score_row(op->score, s, z, experts);
    row_clear(ds, experts);
    if (op->pull.data) {
        const float *pull = float_row(op->pull, t / op->row_tokens);
        const float log_sum = softmax(dz, z, experts);
        row_scale(dz, dz, 2 * log_sum * pull[experts], experts);
        memcpy(ds, pull, (size_t)experts * sizeof(float));
        share_backward(ds, s, experts);
    }
    gather_chosen(op, t, picked, is_chosen_softmax(op) ? z : s);
    if (is_chosen_softmax(op)) softmax(picked, picked, k);
    row_scale(gradient, op->d_weights + t * k, op->scale, k);
    if (op->normalise) share_backward(gradient, picked, k);
    for (int64_t j = 0; j < k; j++) {
        if (is_chosen_softmax(op)) {
            dz[chosen[j]] += picked[j] * gradient[j];
        } else {
            ds[chosen[j]] += gradient[j];
        }
    }
    score_row_backward(op->score, dz, ds, s, z, experts);
}

static void route_backward_rows(const void *arguments, const Task *task) {
    const Route *op = arguments;
    for (int64_t t = task->first; t < task->end; t++) {
        float *dz = float_row(op->d_logits, t);
        row_clear(dz, op->logits.cols);
        if (op->is_real[t]) route_token_backward(op, t, dz, task->workspace);
    }
}

void cpu_route_backward(Launch *launch, const Route *op) {
    run_tasks(launch, route_work(op), route_backward_rows, op);
}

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
