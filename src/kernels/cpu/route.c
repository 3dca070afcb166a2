/* The router, a token at a time. Choosing k of E costs k passes over the values, which are in the first cache. */
#include "kernels/cpu/router.h"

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

/* `spare` has room for 2 E floats. */
static void drop_groups(const Route *op, float *values, float *spare) {
    const int64_t experts = op->logits.cols, size = experts / op->groups;
    float *worth = spare, *members = spare + op->groups;
    for (int g = 0; g < op->groups; g++) {
        row_copy(members, values + g * size, size);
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
        row_copy(ds, pull, experts);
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
