/* Mamba-2 (Dao and Gu, 2024): a short convolution, a scan with a decay for each head, and a gated group norm. */
#include "graph/ops/scan.h"
#include "layers/layer.h"

typedef struct MambaConfig {
    int64_t hidden, heads, head_dim, groups, state_dim, conv_width, norm_groups;
    bool biased, conv_biased;
    float step_min, step_max, norm_eps;
} MambaConfig;

static const void *mamba_configure(Settings *settings, const SharedConfig *shared, LayerPlace place) {
    MambaConfig *c = ARENA_NEW(settings->arena, MambaConfig);
    c->hidden = shared->hidden;
    c->head_dim = setting_int(settings, "mamba-head-dim", 0);
    settings_check(settings, options_has(settings->options, "mamba-num-heads") || 2 * c->hidden % c->head_dim == 0,
                   "--mamba-head-dim is %lld, which does not divide twice --hidden-size, %lld.\n"
                   "Change it, or give --mamba-num-heads.",
                   (long long)c->head_dim, 2 * (long long)c->hidden);
    c->heads = setting_int(settings, "mamba-num-heads", 2 * c->hidden / c->head_dim);
    c->groups = setting_int(settings, "mamba-num-groups", 0);
    c->norm_groups = setting_int(settings, "mamba-norm-groups", c->groups);
    settings_check_divides(settings, "mamba-num-groups", c->groups, "mamba-num-heads", c->heads);
    settings_check_divides(settings, "mamba-norm-groups", c->norm_groups, "mamba-num-heads", c->heads);
    c->state_dim = setting_int(settings, "mamba-state-dim", 0);
    c->conv_width = setting_int(settings, "mamba-conv-kernel-dim", 0);
    c->biased = setting_switch(settings, "add-mamba-bias");
    c->conv_biased = !setting_switch(settings, "disable-mamba-conv-bias");
    c->norm_eps = (float)setting_number(settings, "mamba-norm-epsilon", 0);
    c->step_min = (float)setting_number(settings, "mamba-dt-limit-min", 0);
    c->step_max = (float)setting_number(settings, "mamba-dt-limit-max", 0);
    settings_check(settings, c->step_max == 0 || c->step_min <= c->step_max,
                   "--mamba-dt-limit-min is %g, above --mamba-dt-limit-max, %g.", c->step_min, c->step_max);
    return c;
}

static Tensor *mamba_forward(Scope *s, const void *config, Tensor *x, const Batch *batch) {
    const MambaConfig *c = config;
    const int64_t heads = c->heads, inner = heads * c->head_dim, states = c->groups * c->state_dim;
    enum { Z, X, B, C, DT, SECTIONS };
    const Section fused[SECTIONS] = {{"z", inner, heads},
                                     {"x", inner, heads},
                                     {"B", states, c->groups},
                                     {"C", states, c->groups},
                                     {"dt", heads, heads}};
    s = scope_child(s, "mixer");

    Tensor *p = project(s, "in_proj", x, c->biased, .rows = {fused, SECTIONS}, .shard = SHARD_ROWS, .muon = MUON_NEVER);
    Tensor *xbc = convolve(s, sections(s, p, X, C), c->conv_width, c->conv_biased, batch);
    GateInputs gates = {.raw_decay = section(s, p, DT), .step_min = c->step_min, .step_max = c->step_max};
    gates.dt_bias = param(s, "dt_bias", .shape = {heads}, .shard = SHARD_ROWS, .init = INIT_DT_BIAS, .fp32 = true);
    gates.a_log = param(s, "A_log", .shape = {heads}, .shard = SHARD_ROWS, .init = INIT_A_LOG, .fp32 = true);
    const ScanInputs rule = {
        .rule = SCAN_ADDITIVE,
        .q = section(s, xbc, C - X),
        .k = section(s, xbc, B - X),
        .v = section(s, xbc, 0),
        .skip = param(s, "D", .shape = {heads}, .shard = SHARD_ROWS, .init = INIT_ONES, .fp32 = true),
        .gates = scan_gates(s, &gates),
        .key_dim = c->state_dim,
        .scale = 1,
    };
    const NormWeights norm = {
        .weight = param(s, "norm.weight", .shape = {inner}, .shard = SHARD_ROWS, .init = INIT_ONES),
        .eps = c->norm_eps,
    };
    Tensor *y = gated_norm(s, scan(s, &rule, batch), section(s, p, Z), &norm, inner / c->norm_groups, ACT_SILU, true);
    return project(s, "out_proj", y, c->biased, .shape = {width(x)}, .shard = SHARD_COLUMNS, .init = INIT_OUTPUT);
}

static bool mamba_review(const void *config, const Review *review, Error *err) {
    review_scan(review, "mixer");
    return true;
}

/* Megatron takes the inner width for twice the hidden size, whatever it is, and leaves the convolution out. */
static Flops mamba_flops(const void *config) {
    const MambaConfig *c = config;
    const int64_t h = c->hidden, projections = 2 * h * (6 * h + 2 * c->groups * c->state_dim + c->heads);
    return (Flops){.per_token = (double)(projections + 14 * h * c->state_dim)};
}

static void mamba_check_layout(const void *config, Limits *limits) {
    const MambaConfig *c = config;
    limit_ranks(limits, AXIS_TENSOR, c->groups, "--mamba-num-groups");
    limit_ranks(limits, AXIS_TENSOR, c->norm_groups, "--mamba-norm-groups");
}

const LayerKind mamba_layer = {
    .symbol = 'M',
    .title = "Mamba-2",
    .norm_prefix = "mixer.in_proj.layer_norm_",
    .configure = mamba_configure,
    .forward = mamba_forward,
    .review = mamba_review,
    .flops = mamba_flops,
    .check_layout = mamba_check_layout,
};
