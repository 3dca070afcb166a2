/* Gated DeltaNet (Yang et al., 2024) and Kimi Delta Attention (Kimi Team, 2025): a short convolution, the gated delta
 * rule, and a gated norm on each head. The first has a decay for each head, and the second for each key channel. */
#include <float.h>
#include <math.h>

#include "graph/ops/scan.h"
#include "layers/layer.h"

/* The lowest bound that --kda-safe-gate accepts. braid's scans need none. */
static const float SAFE_LOG_DECAY = -5;

typedef struct DeltaConfig {
    int64_t key_heads, value_heads, key_dim, value_dim, conv_width;
    NormConfig out_norm;
    Activation out_gate;
    Init dt_bias_init;
    bool low_rank_gates;
    float lower_bound; /* of the log-decay; 0: none */
} DeltaConfig;

/* What the input projections give. */
typedef struct Projected {
    Tensor *qkv, *decay, *beta, *z;
} Projected;

enum { Q, K, V };

static DeltaConfig *delta_configure(Settings *settings, const SharedConfig *shared) {
    DeltaConfig *c = ARENA_NEW(settings->arena, DeltaConfig);
    c->key_heads = setting_int(settings, "linear-num-key-heads", 0);
    c->value_heads = setting_int(settings, "linear-num-value-heads", 0);
    c->key_dim = setting_int(settings, "linear-key-head-dim", 0);
    c->value_dim = setting_int(settings, "linear-value-head-dim", 0);
    c->conv_width = setting_int(settings, "linear-conv-kernel-dim", 0);
    c->out_norm.eps = shared->norm.eps;
    c->out_norm.zero_centred = shared->norm.zero_centred && !setting_switch(settings, "linear-plain-out-norm");
    return c;
}

static Tensor *delta_mix(Scope *s, const DeltaConfig *c, const Projected *p, int64_t hidden, const Batch *batch) {
    Tensor *qkv = convolve(s, p->qkv, c->conv_width, false, batch);
    /* The decay is an exponential of these two, so rounding them to bf16 would change what a head remembers. */
    GateInputs gates = {.raw_decay = p->decay, .raw_beta = p->beta, .lower_bound = c->lower_bound};
    gates.dt_bias = param(s, "dt_bias", .shape = {width(p->decay) * tensor_group(s)->size}, .shard = SHARD_ROWS,
                          .init = c->dt_bias_init, .fp32 = true);
    gates.a_log = param(s, "A_log", .shape = {c->value_heads}, .shard = SHARD_ROWS, .init = INIT_A_LOG, .fp32 = true);
    const NormWeights out_norm = norm_weights(s, "out_norm.", c->value_dim, c->out_norm);

    const ScanInputs rule = {
        .rule = SCAN_DELTA,
        .q = section(s, qkv, Q),
        .k = section(s, qkv, K),
        .v = section(s, qkv, V),
        .gates = scan_gates(s, &gates),
        .key_dim = c->key_dim,
        .scale = 1 / sqrtf((float)c->key_dim),
        .normalise_qk = true,
    };
    Tensor *o = scan(s, &rule, batch);
    o = gated_norm(scope_part(s, "gdn_norm_out"), o, p->z, &out_norm, c->value_dim, c->out_gate, false);
    return project(s, "out_proj", o, false, .shape = {hidden}, .shard = SHARD_COLUMNS, .init = INIT_OUTPUT);
}

static bool delta_review(const void *config, const Review *review, Error *err) {
    review_scan(review, "self_attention");
    return true;
}

static void delta_check_layout(const void *config, Limits *limits) {
    const DeltaConfig *c = config;
    limit_ranks(limits, AXIS_TENSOR, c->key_heads, "--linear-num-key-heads");
}

static const void *gdn_configure(Settings *settings, const SharedConfig *shared, LayerPlace place) {
    DeltaConfig *c = delta_configure(settings, shared);
    settings_check_divides(settings, "linear-num-key-heads", c->key_heads, "linear-num-value-heads", c->value_heads);
    c->out_gate = ACT_SILU;
    c->dt_bias_init = INIT_ONES;
    return c;
}

static Tensor *gdn_forward(Scope *s, const void *config, Tensor *x, const Batch *batch) {
    const DeltaConfig *c = config;
    const int64_t heads = c->value_heads, keys = c->key_heads * c->key_dim, values = heads * c->value_dim;
    enum { Z = V + 1, BETA, ALPHA, SECTIONS };
    const Section fused[SECTIONS] = {{"query", keys, c->key_heads}, {"key", keys, c->key_heads},
                                     {"value", values, heads},      {"z", values, heads},
                                     {"beta", heads, heads},        {"alpha", heads, heads}};
    s = scope_part(scope_child(s, "self_attention"), "gdn");

    Tensor *p = project(s, "in_proj", x, false, .rows = {fused, SECTIONS}, .shard = SHARD_ROWS);
    const Projected parts = {sections(s, p, Q, V), section(s, p, ALPHA), section(s, p, BETA), section(s, p, Z)};
    return delta_mix(s, c, &parts, width(x), batch);
}

static const void *kda_configure(Settings *settings, const SharedConfig *shared, LayerPlace place) {
    DeltaConfig *c = delta_configure(settings, shared);
    settings_check(settings, c->key_heads == c->value_heads,
                   "K needs as many key heads as value heads, but --linear-num-key-heads is %lld and "
                   "--linear-num-value-heads is %lld.",
                   (long long)c->key_heads, (long long)c->value_heads);
    settings_check(settings, c->key_dim == c->value_dim,
                   "K needs heads of one size, but --linear-key-head-dim is %lld and --linear-value-head-dim is %lld.",
                   (long long)c->key_dim, (long long)c->value_dim);
    c->out_gate = ACT_SIGMOID;
    c->dt_bias_init = INIT_DT_BIAS;
    c->low_rank_gates = setting_switch(settings, "kda-low-rank-gates");

    const double bound = setting_number(settings, "kda-lower-bound", 0);
    c->lower_bound = (float)bound;
    settings_check(settings, bound == 0 || c->lower_bound <= -FLT_MIN,
                   "--kda-lower-bound is %g, too near 0 for float32.", bound);
    if (setting_switch(settings, "kda-safe-gate")) {
        settings_check(settings, bound < 0, "--kda-safe-gate needs --kda-lower-bound.\nGive it a value in [-5, 0).");
        settings_check(settings, bound >= SAFE_LOG_DECAY,
                       "--kda-lower-bound is %.15g, but --kda-safe-gate needs it in [-5, 0).\n"
                       "Raise it, or leave --kda-safe-gate out.",
                       bound);
    }
    return c;
}

static Tensor *project_low_rank(Scope *s, const char *down, const char *up, Tensor *x, int64_t rank, int64_t size) {
    return project(s, up, project(s, down, x, false, .shape = {rank}), false, .shape = {size}, .shard = SHARD_ROWS);
}

static Tensor *kda_forward(Scope *s, const void *config, Tensor *x, const Batch *batch) {
    const DeltaConfig *c = config;
    const int64_t heads = c->value_heads, size = heads * c->value_dim, direct = c->low_rank_gates ? 0 : size;
    enum { DECAY = V + 1, GATE, SECTIONS };
    const Section fused[SECTIONS] = {{"query", size, heads},
                                     {"key", size, heads},
                                     {"value", size, heads},
                                     {"g", direct, heads},
                                     {"gate", direct, heads}};
    s = scope_part(scope_child(s, "self_attention"), "gdn");

    Tensor *p = project(s, "in_proj", x, false, .rows = {fused, SECTIONS}, .shard = SHARD_ROWS);
    Projected parts = {.qkv = sections(s, p, Q, V), .decay = section(s, p, DECAY), .z = section(s, p, GATE)};
    parts.beta = project(s, "beta_proj", x, false, .shape = {heads}, .shard = SHARD_ROWS);
    if (c->low_rank_gates) {
        parts.decay = project_low_rank(s, "f_a_proj", "f_b_proj", x, c->value_dim, size);
        parts.z = project_low_rank(s, "g_a_proj", "g_b_proj", x, c->value_dim, size);
    }
    return delta_mix(s, c, &parts, width(x), batch);
}

const LayerKind gated_delta_net_layer = {
    .symbol = 'G',
    .title = "Gated DeltaNet",
    .norm_prefix = "self_attention.in_proj.layer_norm_",
    .configure = gdn_configure,
    .forward = gdn_forward,
    .review = delta_review,
    .check_layout = delta_check_layout,
};

const LayerKind kda_layer = {
    .symbol = 'K',
    .title = "Kimi Delta Attention",
    .norm_prefix = "input_layernorm.",
    .configure = kda_configure,
    .forward = kda_forward,
    .review = delta_review,
    .check_layout = delta_check_layout,
};
