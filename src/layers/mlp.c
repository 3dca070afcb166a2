/* The dense MLP: W2 f(W1 x), or gated, W2 (f(a) * b) with [a | b] = W1 x. */
#include "graph/ops/activate.h"
#include "layers/layer.h"

typedef struct MlpConfig {
    int64_t inner;
    Activation function;
    bool gated, biased;
    float clamp;
} MlpConfig;

static const void *mlp_configure(Settings *settings, const SharedConfig *shared, LayerPlace place) {
    MlpConfig *c = ARENA_NEW(settings->arena, MlpConfig);
    c->gated = setting_switch(settings, "swiglu");
    const bool squared_relu = setting_switch(settings, "squared-relu");
    settings_check(settings, !c->gated || !squared_relu, "--swiglu and --squared-relu exclude each other.");
    c->function = squared_relu ? ACT_SQUARED_RELU : ACT_GELU;
    if (c->gated) {
        c->function = ACT_SILU;
        c->clamp = (float)setting_number(settings, "activation-func-clamp-value", 0);
    }
    const int64_t gated_default = max_i64(64, 8 * shared->hidden / 3 / 64 * 64); /* as many weights as 4h ungated */
    c->inner = setting_int(settings, "ffn-hidden-size", c->gated ? gated_default : 4 * shared->hidden);
    c->biased = shared->mlp_bias;
    return c;
}

static Tensor *mlp_forward(Scope *s, const void *config, Tensor *x, const Batch *batch) {
    const MlpConfig *c = config;
    enum { GATE, UP, SECTIONS };
    const Section fused[SECTIONS] = {{"gate", c->gated ? c->inner : 0}, {"up", c->inner}};
    s = scope_part(scope_child(s, "mlp"), "mlp");

    Tensor *p = project(s, "linear_fc1", x, c->biased, .rows = {fused, SECTIONS}, .shard = SHARD_ROWS);
    Tensor *inner = c->gated ? activate(s, c->function, section(s, p, GATE), section(s, p, UP), c->clamp)
                             : activate(s, c->function, p, NULL, 0);
    return project(s, "linear_fc2", inner, c->biased, .shape = {width(x)}, .shard = SHARD_COLUMNS, .init = INIT_OUTPUT);
}

const LayerKind mlp_layer = {'-', "dense MLP", "mlp.linear_fc1.layer_norm_", mlp_configure, mlp_forward};
