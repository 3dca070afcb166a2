#include "kernels/reference/reference.h"

static double softplus(double x) {
    return fmax(x, 0) + log1p(exp(-fabs(x)));
}

static double log_sum_exp(const double *z, int64_t count) {
    double largest = -INFINITY, sum = 0;
    for (int64_t e = 0; e < count; e++) largest = fmax(largest, z[e]);
    for (int64_t e = 0; e < count; e++) sum += exp(z[e] - largest);
    return largest + log(sum);
}

static void score_all(ScoreFunction function, const double *z, double *s, int64_t count) {
    const double log_sum = log_sum_exp(z, count);
    for (int64_t e = 0; e < count; e++) {
        if (function == SCORE_SOFTMAX) s[e] = exp(z[e] - log_sum);
        if (function == SCORE_SIGMOID) s[e] = sigmoid(z[e]);
        if (function == SCORE_SQRT_SOFTPLUS) s[e] = sqrt(softplus(z[e]));
    }
}

/* Adds to dz the gradient that ds, that of the scores s, gives their logits. */
static void score_all_backward(ScoreFunction function, const double *z, const double *s, const double *ds, double *dz,
                               int64_t count) {
    const double mean = dot(s, ds, count);
    for (int64_t e = 0; e < count; e++) {
        if (function == SCORE_SOFTMAX) dz[e] += s[e] * (ds[e] - mean);
        if (function == SCORE_SIGMOID) dz[e] += ds[e] * s[e] * sigmoid(-z[e]);
        if (function == SCORE_SQRT_SOFTPLUS && s[e] > 0) dz[e] += ds[e] * sigmoid(z[e]) / (2 * s[e]);
    }
}

/* p = s / (sum of s + epsilon), which leaves a softmax as it is. Returns the divisor. */
static double share_out(const double *s, double *p, int64_t count) {
    double total = SCORE_EPSILON;
    for (int64_t e = 0; e < count; e++) total += s[e];
    for (int64_t e = 0; e < count; e++) p[e] = s[e] / total;
    return total;
}

/* Replaces `gradient`, that of share_out's p, by that of s. */
static void share_out_backward(const double *s, double *gradient, int64_t count) {
    double *p = new_doubles(count);
    const double total = share_out(s, p, count), mean = dot(p, gradient, count);
    for (int64_t e = 0; e < count; e++) gradient[e] = (gradient[e] - mean) / total;
    free(p);
}

/* The `wanted` largest values, best first and ties to the lower index. `barred` is non-zero for those not to take. */
static void take_best(const double *values, const double *barred, int64_t count, int wanted, int32_t *best) {
    double *taken = new_doubles(count);
    for (int j = 0; j < wanted; j++) {
        best[j] = NO_EXPERT;
        for (int32_t e = 0; e < count; e++) {
            if (taken[e] != 0 || (barred && barred[e] != 0)) continue;
            if (best[j] == NO_EXPERT || values[e] > values[best[j]]) best[j] = e;
        }
        taken[best[j]] = 1;
    }
    free(taken);
}

static void bar_groups(const Route *r, const double *values, double *barred) {
    const int64_t experts = r->logits.cols, size = experts / r->groups;
    double *worth = new_doubles(r->groups);
    int32_t *best = calloc((size_t)experts, sizeof *best);
    REQUIRE(best);
    for (int g = 0; g < r->groups; g++) {
        take_best(values + g * size, NULL, size, r->group_experts, best);
        for (int j = 0; j < r->group_experts; j++) worth[g] += values[g * size + best[j]];
    }
    take_best(worth, NULL, r->groups, r->groups_kept, best);
    for (int64_t e = 0; e < experts; e++) barred[e] = 1;
    for (int j = 0; j < r->groups_kept; j++) memset(barred + best[j] * size, 0, (size_t)size * sizeof *barred);
    free(worth);
    free(best);
}

static bool is_chosen_softmax(const Route *r) {
    return r->score == SCORE_SOFTMAX && r->normalise;
}

static void choose(const Route *r, int64_t t, const double *z, const double *s, int32_t *chosen) {
    const int32_t *given = r->replayed.data ? matrix_row(r->replayed, t) : NULL;
    if (r->table.data) given = matrix_row(r->table, r->ids[t]);
    if (given && given[0] != NO_EXPERT) {
        memcpy(chosen, given, (size_t)r->top_k * sizeof *chosen);
        return;
    }
    const int64_t experts = r->logits.cols;
    double *values = new_doubles(2 * experts), *barred = values + experts;
    for (int64_t e = 0; e < experts; e++) {
        values[e] = is_chosen_softmax(r) ? z[e] : (float)s[e] + (r->bias ? r->bias[e] : 0);
    }
    if (r->groups > 0) bar_groups(r, values, barred);
    take_best(values, barred, experts, r->top_k, chosen);
    free(values);
}

/* The scores of the chosen experts, before they are shared out; `z` receives their logits. */
static void chosen_scores(const Route *r, int64_t t, const double *all_scores, double *z, double *s) {
    const int32_t *chosen = r->chosen + t * r->top_k;
    for (int j = 0; j < r->top_k; j++) {
        z[j] = get(r->logits, t, chosen[j]);
        s[j] = all_scores[chosen[j]];
    }
    if (is_chosen_softmax(r)) score_all(SCORE_SOFTMAX, z, s, r->top_k);
}

void reference_route(Launch *launch, const Route *r) {
    if (launch->measuring) return;
    const int64_t experts = r->logits.cols, k = r->top_k;
    double *z = new_doubles(2 * experts + 2 * k), *s = z + experts, *chosen_z = s + experts, *w = chosen_z + k;
    for (int64_t t = 0; t < r->logits.rows; t++) {
        for (int64_t j = 0; j < k; j++) {
            r->chosen[t * k + j] = NO_EXPERT;
            r->weights[t * k + j] = 0;
        }
        if (!r->is_real[t]) continue;
        get_run(z, r->logits, t, 0, experts);
        score_all(r->score, z, s, experts);
        choose(r, t, z, s, r->chosen + t * k);
        chosen_scores(r, t, s, chosen_z, w);
        if (r->normalise) share_out(w, w, k);
        for (int64_t j = 0; j < k; j++) r->weights[t * k + j] = (float)(r->scale * w[j]);
    }
    free(z);
}

/* Adds the gradient of a token's weights: to dz for a softmax over the chosen, else to ds. */
static void weights_backward(const Route *r, int64_t t, const double *all_scores, double *ds, double *dz) {
    const int64_t k = r->top_k;
    const int32_t *chosen = r->chosen + t * k;
    double *z = new_doubles(4 * k), *s = z + k, *gradient = s + k, *d_chosen_z = gradient + k;
    chosen_scores(r, t, all_scores, z, s);
    for (int64_t j = 0; j < k; j++) gradient[j] = (double)r->scale * r->d_weights[t * k + j];
    if (is_chosen_softmax(r)) {
        score_all_backward(SCORE_SOFTMAX, z, s, gradient, d_chosen_z, k);
        for (int64_t j = 0; j < k; j++) dz[chosen[j]] += d_chosen_z[j];
    } else {
        if (r->normalise) share_out_backward(s, gradient, k);
        for (int64_t j = 0; j < k; j++) ds[chosen[j]] += gradient[j];
    }
    free(z);
}

void reference_route_backward(Launch *launch, const Route *r) {
    if (launch->measuring) return;
    const int64_t experts = r->logits.cols;
    for (int64_t t = 0; t < r->logits.rows; t++) {
        double *z = new_doubles(4 * experts), *s = z + experts, *ds = s + experts, *dz = ds + experts;
        get_run(z, r->logits, t, 0, experts);
        score_all(r->score, z, s, experts);
        if (r->is_real[t] && r->pull.data) {
            const int64_t row = t / r->row_tokens;
            const double log_sum = log_sum_exp(z, experts);
            get_run(ds, r->pull, row, 0, experts);
            share_out_backward(s, ds, experts);
            for (int64_t e = 0; e < experts; e++)
                dz[e] = get(r->pull, row, experts) * 2 * log_sum * exp(z[e] - log_sum);
        }
        if (r->is_real[t]) {
            weights_backward(r, t, s, ds, dz);
            score_all_backward(r->score, z, s, ds, dz, experts);
        }
        put_run(r->d_logits, t, 0, experts, dz);
        free(z);
    }
}

static void tally_token(const RouterTally *r, int64_t t, double *sums) {
    const int64_t experts = r->logits.cols;
    double *z = new_doubles(2 * experts), *p = z + experts, *extras = sums + 2 * experts;
    int32_t *best = calloc((size_t)r->top_k, sizeof *best);
    REQUIRE(best);
    get_run(z, r->logits, t, 0, experts);
    take_best(z, NULL, experts, r->top_k, best);
    for (int j = 0; j < r->top_k; j++) sums[best[j]] += 1;
    score_all(r->score, z, p, experts);
    share_out(p, p, experts);
    for (int64_t e = 0; e < experts; e++) {
        sums[experts + e] += p[e];
        if (p[e] > 0) extras[TALLY_ENTROPY] -= p[e] * log(p[e]);
    }
    extras[TALLY_TOKENS] += 1;
    extras[TALLY_Z_LOSS] += pow(log_sum_exp(z, experts), 2);
    free(z);
    free(best);
}

void reference_router_tally(Launch *launch, const RouterTally *r) {
    if (launch->measuring) return;
    for (int64_t row = 0; row < r->tally.rows; row++) {
        double *sums = new_doubles(r->tally.cols);
        for (int64_t t = row * r->row_tokens; t < (row + 1) * r->row_tokens; t++) {
            if (r->is_real[t]) tally_token(r, t, sums);
        }
        put_run(r->tally, row, 0, r->tally.cols, sums);
        free(sums);
    }
}
