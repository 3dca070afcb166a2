/* The parts of a mixture of experts. */
#include "problems.h"

static const int32_t *all_real(Timing *t) {
    int32_t *is_real = ARENA_ARRAY(t->arena, int32_t, t->tokens);
    for (int64_t i = 0; i < t->tokens; i++) is_real[i] = 1;
    return timing_upload(t, is_real, (size_t)t->tokens * sizeof *is_real);
}

static int32_t *integers(Timing *t, int64_t count) {
    return timing_allocate(t, (size_t)count * sizeof(int32_t));
}

/* With the auxiliary losses, as in training. */
void time_router(Timing *t, const Problem *p) {
    Route r = {SCORE_SOFTMAX, .normalise = true, .scale = 1, .top_k = p->top_k, .row_tokens = t->tokens};
    r.logits = timing_input(t, p->experts, DTYPE_F32, -2, 2);
    r.is_real = all_real(t);
    r.chosen = integers(t, t->tokens * p->top_k);
    r.weights = timing_floats(t, t->tokens * p->top_k, 0, 0);
    TIME(t, FORWARD, route, &r);

    RouterTally tally = {r.score, r.top_k, r.row_tokens, r.logits, r.is_real};
    tally.tally = timing_random(t, 1, 2 * p->experts + TALLY_EXTRAS, DTYPE_F32, 0, 0);
    TIME(t, FORWARD, router_tally, &tally);

    Balance b = {r.top_k, {0.01F}, timing_floats(t, 1, 1, 1), tally.tally};
    b.history = timing_floats(t, p->experts + 1, 0, 0);
    b.terms = timing_floats(t, ROUTER_TERMS, 0, 0);
    b.pull = timing_random(t, 1, p->experts + 1, DTYPE_F32, 0, 0);
    TIME(t, FORWARD, balance, &b);

    r.pull = b.pull;
    r.d_weights = timing_floats(t, t->tokens * p->top_k, -1, 1);
    r.d_logits = timing_gradient(t, r.logits);
    TIME(t, BACKWARD, route_backward, &r);
}

/* Each token takes different experts, all equally likely. */
static const int32_t *random_choices(Timing *t, const Problem *p) {
    int32_t *deck = ARENA_ARRAY(t->arena, int32_t, p->experts);
    for (int e = 0; e < p->experts; e++) deck[e] = e;
    const int64_t pairs = t->tokens * p->top_k;
    int32_t *chosen = ARENA_ARRAY(t->arena, int32_t, pairs);
    for (int64_t pair = 0; pair < pairs; pair++) {
        const int64_t j = pair % p->top_k;
        const int64_t drawn = j + (int64_t)(random_bits(1, (uint64_t)pair) % (uint64_t)(p->experts - j));
        chosen[pair] = deck[drawn];
        deck[drawn] = deck[j];
        deck[j] = chosen[pair];
    }
    return timing_upload(t, chosen, (size_t)pairs * sizeof *chosen);
}

static Matrix expert_weights(Timing *t, int64_t rows, int64_t cols) {
    const Matrix w = timing_random(t, rows, cols, t->precision, -0.035F, 0.035F);
    return timing_moves(t, BACKWARD, timing_moves(t, FORWARD, w));
}

static Matrix expert_gradient(Timing *t, Matrix of, bool is_read) {
    void *zeros = timing_allocate(t, (size_t)(of.rows * of.cols) * sizeof(float));
    const Matrix gradient = timing_moves(t, BACKWARD, matrix_dense(zeros, of.rows, of.cols, DTYPE_F32));
    return is_read ? timing_moves(t, BACKWARD, gradient) : gradient;
}

/* From given choices to the combined output. */
void time_experts(Timing *t, const Problem *p) {
    const int64_t pairs = t->tokens * p->top_k, hidden = p->gated ? 2 * p->out_width : p->out_width;
    const SortPairs s = {
        pairs, p->experts, random_choices(t, p), integers(t, p->experts + 1), integers(t, pairs), integers(t, pairs)};
    TIME(t, FORWARD, sort_pairs, &s);

    Experts e = {p->experts, p->top_k,  p->gated ? ACT_SILU : ACT_SQUARED_RELU, p->gated, 0, s.starts,
                 s.pair_at,  s.place_of};
    e.weights = timing_floats(t, pairs, 0, 0.2F);
    e.x = timing_activation(t, p->width);
    e.w1 = expert_weights(t, p->experts * hidden, p->width);
    e.w2 = expert_weights(t, p->experts * p->width, p->out_width);
    e.hidden = timing_random(t, pairs, hidden, t->precision, 0, 0);
    e.y = timing_output(t, p->width, t->precision);
    count_flops(t, 2.0 * (double)(pairs * p->width * (hidden + p->out_width)));
    TIME(t, FORWARD, experts, &e);

    e.dy = timing_gradient(t, e.y);
    e.dx = timing_gradient(t, e.x);
    e.d_weights = timing_floats(t, pairs, 0, 0);
    e.d_w1 = expert_gradient(t, e.w1, p->adds);
    e.d_w2 = expert_gradient(t, e.w2, p->adds);
    e.overwrite = !p->adds;
    TIME(t, BACKWARD, experts_backward, &e);
}
