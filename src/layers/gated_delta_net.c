/* Gated DeltaNet (Yang et al., 2024): a short convolution, the gated delta rule, and a gated norm on each head. */
#include <math.h>

#include "graph/ops/scan.h"
#include "layers/layer.h"

typedef struct DeltaConfig {
    int64_t key_heads, value_heads, key_dim, value_dim, conv_width;
    NormConfig out_norm;
} DeltaConfig;

static const void *delta_configure(Settings *settings, const SharedConfig *shared, LayerPlace place) {
    DeltaConfig *c = ARENA_NEW(settings->arena, DeltaConfig);
    c->key_heads = setting_int(settings, "linear-num-key-heads", 0);
    c->value_heads = setting_int(settings, "linear-num-value-heads", 0);
    c->key_dim = setting_int(settings, "linear-key-head-dim", 0);
    c->value_dim = setting_int(settings, "linear-value-head-dim", 0);
    c->conv_width = setting_int(settings, "linear-conv-kernel-dim", 0);
    settings_check_divides(settings, "linear-num-key-heads", c->key_heads, "linear-num-value-heads", c->value_heads);
    c->out_norm.eps = shared->norm.eps;
    c->out_norm.zero_centred = shared->norm.zero_centred && !setting_switch(settings, "linear-plain-out-norm");
    return c;
}

static Tensor *delta_forward(Scope *s, const void *config, Tensor *x, const Batch *batch) {
    const DeltaConfig *c = config;
    const int64_t heads = c->value_heads, keys = c->key_heads * c->key_dim, values = heads * c->value_dim;
    enum { Q, K, V, Z, BETA, ALPHA, SECTIONS };
    const Section fused[SECTIONS] = {{"query", keys, c->key_heads}, {"key", keys, c->key_heads},
                                     {"value", values, heads},      {"z", values, heads},
                                     {"beta", heads, heads},        {"alpha", heads, heads}};
    s = scope_part(scope_child(s, "self_attention"), "gdn");

    Tensor *p = project(s, "in_proj", x, false, .rows = {fused, SECTIONS}, .shard = SHARD_ROWS);
    Tensor *w_conv =
        param(s, "conv1d.weight", .rows = {fused, V + 1}, .shape = {0, 1, c->conv_width}, .shard = SHARD_ROWS,
              .init = INIT_UNIFORM, .bound = 1 / sqrtf((float)c->conv_width), .as_array = true);
    /* The decay is an exponential of these two, so rounding them to bf16 would change what a head remembers. */
    Tensor *dt_bias = param(s, "dt_bias", .shape = {heads}, .shard = SHARD_ROWS, .init = INIT_ONES, .fp32 = true);
    Tensor *a_log = param(s, "A_log", .shape = {heads}, .shard = SHARD_ROWS, .init = INIT_A_LOG, .fp32 = true);
    const NormWeights out_norm = norm_weights(s, "out_norm.", c->value_dim, c->out_norm);

    Tensor *qkv = short_conv(s, sections(s, p, Q, V), w_conv, NULL, batch);
    const GateInputs gates = {
        .raw_decay = section(s, p, ALPHA), .raw_beta = section(s, p, BETA), .a_log = a_log, .dt_bias = dt_bias};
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
    o = gated_norm(scope_part(s, "gdn_norm_out"), o, section(s, p, Z), &out_norm, c->value_dim, ACT_SILU, false);
    return project(s, "out_proj", o, false, .shape = {width(x)}, .shard = SHARD_COLUMNS, .init = INIT_OUTPUT);
}

const LayerKind gated_delta_net_layer = {'G', "Gated DeltaNet", "self_attention.in_proj.layer_norm_", delta_configure,
                                         delta_forward};
