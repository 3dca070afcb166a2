#include "layers/mlp.h"

#include "graph/ops/activate.h"

enum { GATE, UP, SECTIONS };

MlpConfig mlp_resolve(Settings *settings, const SharedConfig *shared) {
    MlpConfig c = {.gated = setting_switch(settings, "swiglu"), .biased = shared->mlp_bias};
    const bool squared_relu = setting_switch(settings, "squared-relu");
    c.function = squared_relu ? ACT_SQUARED_RELU : ACT_GELU;
    c.inner = 4 * shared->hidden;
    if (c.gated) {
        c.function = ACT_SILU;
        c.clamp = (float)setting_number(settings, "activation-func-clamp-value", 0);
        c.inner = max_i64(64, 8 * shared->hidden / 3 / 64 * 64); /* as many weights as 4h ungated */
    }
    if (options_has(settings->options, "ffn-hidden-size")) c.inner = options_int(settings->options, "ffn-hidden-size");
    return c;
}

Sections mlp_sections(Scope *s, const MlpConfig *c) {
    const Section fused[SECTIONS] = {{"gate", c->gated ? c->inner : 0}, {"up", c->inner}};
    return (Sections){arena_copy(s->graph->arena, fused, sizeof fused), SECTIONS};
}

Tensor *mlp_apply(Scope *s, const MlpConfig *c, Tensor *x) {
    Tensor *p = project(s, "linear_fc1", x, c->biased, .rows = mlp_sections(s, c), .shard = SHARD_ROWS);
    Scope *part = scope_part(s, "mlp_act");
    Tensor *inner = c->gated ? activate(part, c->function, section(s, p, GATE), section(s, p, UP), c->clamp)
                             : activate(part, c->function, p, NULL, 0);
    return project(s, "linear_fc2", inner, c->biased, .shape = {width(x)}, .shard = SHARD_COLUMNS, .init = INIT_OUTPUT);
}

static const void *mlp_configure(Settings *settings, const SharedConfig *shared, LayerPlace place) {
    const MlpConfig c = mlp_resolve(settings, shared);
    settle_int(settings, "ffn-hidden-size", c.inner);
    return arena_copy(settings->arena, &c, sizeof c);
}

static Tensor *mlp_forward(Scope *s, const void *config, Tensor *x, const Batch *batch) {
    return mlp_apply(scope_part(scope_child(s, "mlp"), "mlp"), config, x);
}

static void mlp_check_layout(const void *config, Limits *limits) {
    const MlpConfig *c = config;
    limit_ranks(limits, AXIS_TENSOR, c->inner, "--ffn-hidden-size");
}

const LayerKind mlp_layer = {
    .symbol = '-',
    .title = "dense MLP",
    .norm_prefix = "mlp.linear_fc1.layer_norm_",
    .configure = mlp_configure,
    .forward = mlp_forward,
    .check_layout = mlp_check_layout,
};
