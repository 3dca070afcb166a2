#include "problems.h"

#include <math.h>

void count_flops(Timing *t, double forward) {
    t->cost[FORWARD].flops = forward;
    t->cost[BACKWARD].flops = 2 * forward;
}

static Gain random_gain(Timing *t, int64_t count) {
    return (Gain){timing_floats(t, count, 0.5F, 1.5F), timing_floats(t, count, 0, 0), .eps = 1e-6F};
}

const int32_t *random_ids(Timing *t, int64_t limit) {
    int32_t *ids = ARENA_ARRAY(t->arena, int32_t, t->tokens);
    for (int64_t i = 0; i < t->tokens; i++) ids[i] = (int32_t)pow((double)limit, random_uniform(1, (uint64_t)i)) - 1;
    return timing_upload(t, ids, (size_t)t->tokens * sizeof *ids);
}

static int64_t gate_columns(const Problem *p) {
    return p->heads * (p->mixer == MIXER_KDA ? p->key_dim : 1);
}

void time_scan(Timing *t, const Problem *p) {
    const bool mamba = p->mixer == MIXER_MAMBA;
    Scan s = {t->borders, mamba ? SCAN_ADDITIVE : SCAN_DELTA, p->key_heads, p->heads, p->key_dim, p->value_dim};
    s.normalise_qk = !mamba;
    s.scale = mamba ? 1 : 1 / sqrtf((float)p->key_dim);
    s.skip = mamba ? timing_floats(t, p->heads, 0, 1) : NULL;
    s.q = timing_activation(t, p->key_heads * p->key_dim);
    s.k = timing_activation(t, s.q.cols);
    s.v = timing_activation(t, p->heads * p->value_dim);
    s.log_decay = timing_input(t, gate_columns(p), DTYPE_F32, -0.1F, 0);
    s.beta = timing_input(t, p->heads, DTYPE_F32, 0, 1);
    s.o = timing_output(t, s.v.cols, t->precision);
    if (t->device->kernels->scan_kept_bytes) s.kept = timing_allocate(t, t->device->kernels->scan_kept_bytes(&s));
    count_flops(t, (mamba ? 4.0 : 6.0) * (double)t->tokens * p->heads * p->key_dim * p->value_dim);
    TIME(t, FORWARD, scan, &s);

    s.d_o = timing_gradient(t, s.o);
    s.dq = timing_gradient(t, s.q);
    s.dk = timing_gradient(t, s.k);
    s.dv = timing_gradient(t, s.v);
    s.d_log_decay = timing_gradient(t, s.log_decay);
    s.d_beta = timing_gradient(t, s.beta);
    s.d_skip = mamba ? timing_floats(t, p->heads, 0, 0) : NULL;
    TIME(t, BACKWARD, scan_backward, &s);
}

void time_gates(Timing *t, const Problem *p) {
    ScanGates g = {p->heads, p->mixer == MIXER_KDA ? -5 : 0, 0, INFINITY};
    g.a_log = timing_floats(t, p->heads, 0, 0.5F);
    g.dt_bias = timing_floats(t, gate_columns(p), -6, -3);
    g.raw_decay = timing_activation(t, gate_columns(p));
    if (p->mixer != MIXER_MAMBA) g.raw_beta = timing_activation(t, p->heads);
    g.log_decay = timing_output(t, gate_columns(p), DTYPE_F32);
    g.beta = timing_output(t, p->heads, DTYPE_F32);
    TIME(t, FORWARD, scan_gates, &g);

    g.d_log_decay = timing_gradient(t, g.log_decay);
    g.d_beta = timing_gradient(t, g.beta);
    g.d_raw_decay = timing_gradient(t, g.raw_decay);
    if (p->mixer != MIXER_MAMBA) g.d_raw_beta = timing_gradient(t, g.raw_beta);
    g.d_a_log = timing_floats(t, p->heads, 0, 0);
    g.d_dt_bias = timing_floats(t, gate_columns(p), 0, 0);
    TIME(t, BACKWARD, scan_gates_backward, &g);
}

void time_conv(Timing *t, const Problem *p) {
    ShortConv c = {t->borders, .width = 4};
    c.weight = timing_floats(t, p->width * c.width, -0.5F, 0.5F);
    c.x = timing_activation(t, p->width);
    c.y = timing_output(t, p->width, t->precision);
    TIME(t, FORWARD, short_conv, &c);

    c.dy = timing_gradient(t, c.y);
    c.dx = timing_gradient(t, c.x);
    c.d_weight = timing_floats(t, p->width * c.width, 0, 0);
    TIME(t, BACKWARD, short_conv_backward, &c);
}

void time_attention(Timing *t, const Problem *p) {
    Attention a = {t->borders, p->heads, p->key_heads, p->key_dim, p->value_dim, 1 / sqrtf((float)p->key_dim)};
    a.q = timing_activation(t, p->heads * p->key_dim);
    a.k = timing_activation(t, p->key_heads * p->key_dim);
    a.v = timing_activation(t, p->key_heads * p->value_dim);
    a.o = timing_output(t, p->heads * p->value_dim, t->precision);
    a.log_sum = timing_output(t, p->heads, DTYPE_F32).data;
    t->cost[FORWARD].flops = 2 * t->causal_pairs * p->heads * (p->key_dim + p->value_dim);
    TIME(t, FORWARD, attention, &a);

    a.d_o = timing_gradient(t, a.o);
    a.dq = timing_gradient(t, a.q);
    a.dk = timing_gradient(t, a.k);
    a.dv = timing_gradient(t, a.v);
    t->cost[BACKWARD].flops = 2.5 * t->cost[FORWARD].flops; /* the logits are formed again */
    TIME(t, BACKWARD, attention_backward, &a);
}

void time_rope(Timing *t, const Problem *p) {
    Rope r = {p->key_dim, .rotary_dim = p->key_dim / 4, .normalise = true, .gain = random_gain(t, p->key_dim)};
    int32_t *positions = ARENA_ARRAY(t->arena, int32_t, t->tokens);
    for (int64_t i = 0; i < t->tokens; i++) positions[i] = (int32_t)(i % t->borders.longest);
    r.positions = timing_upload(t, positions, (size_t)t->tokens * sizeof *positions);
    r.turns = timing_floats(t, t->borders.longest * r.rotary_dim, -1, 1);
    r.x = timing_activation(t, p->heads * p->key_dim);
    r.y = timing_output(t, r.x.cols, t->precision);
    TIME(t, FORWARD, rope, &r);

    r.dy = timing_gradient(t, r.y);
    r.dx = timing_gradient(t, r.x);
    TIME(t, BACKWARD, rope_backward, &r);
}

void time_linear(Timing *t, const Problem *p) {
    const Matrix x = timing_activation(t, p->width), y = timing_output(t, p->out_width, t->precision);
    const Matrix weight = timing_random(t, p->out_width, p->width, t->precision, -0.03F, 0.03F);
    const Matmul forward = {x, timing_moves(t, FORWARD, weight), y, .transpose_b = true};
    count_flops(t, 2.0 * (double)t->tokens * (double)p->width * (double)p->out_width);
    TIME(t, FORWARD, matmul, &forward);

    const Matrix dy = timing_gradient(t, y), d_weight = timing_random(t, p->out_width, p->width, DTYPE_F32, 0, 0);
    const Matmul to_input = {dy, timing_moves(t, BACKWARD, weight), timing_gradient(t, x)};
    const Matmul to_weight = {dy, x, timing_moves(t, BACKWARD, d_weight), .transpose_a = true, .accumulate = true};
    TIME(t, BACKWARD, matmul, &to_input);
    TIME(t, BACKWARD, matmul, &to_weight);
}

void time_norm(Timing *t, const Problem *p) {
    Norm n = {random_gain(t, p->width)};
    n.x = timing_activation(t, p->width);
    n.delta = timing_moves(t, FORWARD, timing_random(t, t->tokens, p->width, t->precision, -1, 1));
    n.sum = timing_output(t, p->width, t->precision);
    n.y = timing_output(t, p->width, t->precision);
    TIME(t, FORWARD, norm, &n);

    n.x = n.sum;
    n.dy = timing_gradient(t, n.y);
    n.d_sum = timing_gradient(t, n.sum);
    n.dx = timing_gradient(t, n.x);
    TIME(t, BACKWARD, norm_backward, &n);
}

void time_gated_norm(Timing *t, const Problem *p) {
    GatedNorm n = {random_gain(t, p->value_dim), p->value_dim, p->value_dim, ACT_SILU};
    n.x = timing_activation(t, p->heads * p->value_dim);
    n.z = timing_activation(t, n.x.cols);
    n.y = timing_output(t, n.x.cols, t->precision);
    TIME(t, FORWARD, gated_norm, &n);

    n.dy = timing_gradient(t, n.y);
    n.dx = timing_gradient(t, n.x);
    n.dz = timing_gradient(t, n.z);
    TIME(t, BACKWARD, gated_norm_backward, &n);
}

void time_swiglu(Timing *t, const Problem *p) {
    const Matrix both = timing_activation(t, 2 * p->width);
    Activate a = {ACT_SILU, .x = matrix_columns(both, 0, p->width), .up = matrix_columns(both, p->width, p->width)};
    a.y = timing_output(t, p->width, t->precision);
    TIME(t, FORWARD, activate, &a);

    const Matrix d_both = timing_gradient(t, both);
    a.dy = timing_gradient(t, a.y);
    a.dx = matrix_columns(d_both, 0, p->width);
    a.d_up = matrix_columns(d_both, p->width, p->width);
    TIME(t, BACKWARD, activate_backward, &a);
}

void time_sum(Timing *t, const Problem *p) {
    Combine c = {.scale = 1};
    c.a = timing_activation(t, p->width);
    c.b = timing_activation(t, p->width);
    c.y = timing_output(t, p->width, t->precision);
    TIME(t, FORWARD, combine, &c);
}

void time_embed(Timing *t, const Problem *p) {
    Embed e = {random_ids(t, p->out_width), timing_random(t, p->out_width, p->width, t->precision, -1, 1)};
    e.y = timing_output(t, p->width, t->precision);
    TIME(t, FORWARD, embed, &e);

    e.dy = timing_gradient(t, e.y);
    e.d_table = timing_random(t, p->out_width, p->width, DTYPE_F32, 0, 0);
    TIME(t, BACKWARD, embed_backward, &e);
}

/* With its gradient, which is part of the one pass. */
void time_loss(Timing *t, const Problem *p) {
    TokenLoss l = {timing_activation(t, p->width), .scale = 1, .labels = random_ids(t, p->width)};
    l.logprob = timing_floats(t, t->tokens, 0, 0);
    l.d_logprob = timing_floats(t, t->tokens, -1, -1);
    timing_moves(t, FORWARD, l.logits);
    TIME(t, FORWARD, token_loss, &l);
}

void time_sum_squares(Timing *t, const Problem *p) {
    const Matrix x = timing_moves(t, FORWARD, timing_random(t, p->out_width, p->width, DTYPE_F32, -1, 1));
    const SumSquares s = {x.data, x.rows * x.cols, timing_allocate(t, sizeof(double))};
    TIME(t, FORWARD, sum_squares, &s);
}

static float *updated_floats(Timing *t, int64_t count, float low, float high) {
    t->cost[FORWARD].bytes += 2.0 * sizeof(float) * (double)count;
    return timing_floats(t, count, low, high);
}

void time_adamw(Timing *t, const Problem *p) {
    const UpdateScalars scalars = {{4}, 1, 1, {1e-4F}, 0.1F, 0.5F, 0.5F};
    AdamW a = {{timing_upload(t, &scalars, sizeof scalars), .decays = true}, 0.9F, 0.95F, 1e-8F, 0.1F, 0.05F};
    a.count = p->width * p->out_width;
    a.update.master = updated_floats(t, a.count, -1, 1);
    a.update.gradient = updated_floats(t, a.count, -1, 1);
    a.m = updated_floats(t, a.count, -1, 1);
    a.v = updated_floats(t, a.count, 0, 1);
    if (t->precision != DTYPE_F32) {
        const Matrix copy = timing_moves(t, FORWARD, timing_random(t, 1, a.count, t->precision, 0, 0));
        a.update.working = (WorkingCopy){copy.data, t->precision, t->precision};
    }
    TIME(t, FORWARD, adamw, &a);
}
