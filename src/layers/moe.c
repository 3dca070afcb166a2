/* The mixture of experts: L2 (sum over the chosen of w_e expert_e(L1 x)) + sigmoid(g . x) shared(x). */
#include "graph/ops/activate.h"
#include "graph/ops/combine.h"
#include "graph/ops/linear.h"
#include "graph/ops/spread_experts.h"
#include "layers/mlp.h"
#include "layers/router.h"

typedef struct MoeConfig {
    int64_t hidden;
    int64_t latent; /* 0: L1 and L2 are identities */
    RouterConfig router;
    MlpConfig expert, shared; /* an inner width of 0: there is no shared expert */
    bool shared_gate;
} MoeConfig;

static const void *moe_configure(Settings *settings, const SharedConfig *shared, LayerPlace place) {
    static const char shared_width[] = "moe-shared-expert-intermediate-size";
    MoeConfig *c = ARENA_NEW(settings->arena, MoeConfig);
    c->hidden = shared->hidden;
    c->router = router_resolve(settings, shared, place);
    c->expert = c->shared = mlp_resolve(settings, shared);
    c->expert.inner = setting_int(settings, "moe-ffn-hidden-size", c->expert.inner);
    c->latent = setting_int(settings, "moe-latent-size", 0);
    c->shared.inner = settle_int(settings, shared_width, options_int(settings->options, shared_width));
    c->shared_gate = setting_switch(settings, "moe-shared-expert-gate");
    settings_check(settings, c->shared.inner > 0 || !c->shared_gate, "--moe-shared-expert-gate needs --%s.",
                   shared_width);
    settings_check(settings, c->shared.inner == 0 || !c->shared.biased,
                   "a shared expert (--%s) cannot have biases.\nPass --disable-bias-linear, and no --add-mlp-bias.",
                   shared_width);
    return c;
}

/* Declares experts.`name`.weight from one expert's `spec`, and if the experts have biases, experts.`name`.bias. */
static Tensor *stacked_weight(Scope *s, const MoeConfig *c, const char *name, ParamSpec spec, Tensor **bias) {
    s = scope_child(scope_child(s, "experts"), name);
    spec.stacked = c->router.experts;
    spec.stacked_active = c->router.rule.top_k;
    Tensor *weight = param_tensor(s, "weight", &spec);
    spec.shape[1] = 0;
    spec.init = INIT_ZEROS;
    if (spec.shard == SHARD_COLUMNS) spec.shard = SHARD_NONE;
    if (c->expert.biased) *bias = param_tensor(s, "bias", &spec);
    return weight;
}

static Tensor *routed_part(Scope *s, const MoeConfig *c, Tensor *x, Routing routing, Tensor *base, const Batch *batch) {
    const MlpConfig *mlp = &c->expert;
    ExpertWeights w = {.function = mlp->function, .gated = mlp->gated, .clamp = mlp->clamp};
    w.w1 =
        stacked_weight(s, c, "linear_fc1",
                       (ParamSpec){.shape = {0, width(x)}, .rows = mlp_sections(s, mlp), .shard = SHARD_ROWS}, &w.b1);
    w.w2 = stacked_weight(s, c, "linear_fc2",
                          (ParamSpec){.shape = {width(x), mlp->inner}, .shard = SHARD_COLUMNS, .init = INIT_OUTPUT},
                          &w.b2);
    if (w.b2 && w.w2->param->cutters->rank > 0) { /* only one of the ranks that share an expert adds it */
        w.b2 = buffer_tensor(scope_root(s->graph), "zero biases", w.b2->rows, w.b2->cols, DTYPE_F32);
    }
    return spread_experts(s, x, routing, &w, base, batch);
}

static Tensor *shared_part(Scope *s, const MoeConfig *c, Tensor *x) {
    s = scope_part(scope_child(s, "shared_experts"), "shared_experts");
    Tensor *y = mlp_apply(s, &c->shared, x);
    if (!c->shared_gate) return y;
    Tensor *gate = linear(s, x, param(s, "gate_weight", .shape = {1, width(x)}), NULL);
    return activate(s, ACT_SIGMOID, gate, y, 0);
}

/* The experts' activation is never kept, so recomputing "moe_act" asks for nothing more. */
static Tensor *moe_forward(Scope *s, const void *config, Tensor *x, const Batch *batch) {
    const MoeConfig *c = config;
    s = scope_part(scope_child(s, "mlp"), "moe");
    const Routing routing = router_forward(s, &c->router, x, batch);
    Tensor *shared = c->shared.inner > 0 ? shared_part(s, c, x) : NULL;
    if (c->latent == 0) return routed_part(s, c, x, routing, shared, batch);

    Tensor *latent = project(s, "fc1_latent_proj", x, c->expert.biased, .shape = {c->latent});
    latent = routed_part(s, c, latent, routing, NULL, batch);
    Tensor *y = project(s, "fc2_latent_proj", latent, c->expert.biased, .shape = {c->hidden}, .takes_partial = true,
                        .init = INIT_OUTPUT);
    return combine(s, y, shared, y->dtype);
}

static bool moe_review(const void *config, const Review *review, Error *err) {
    const MoeConfig *c = config;
    return router_review(&c->router, review, err);
}

/* Megatron counts neither the router nor the shared expert's gate. */
static Flops moe_flops(const void *config) {
    const MoeConfig *c = config;
    const double matrices = c->expert.gated ? 3 : 2, hidden = (double)c->hidden, latent = (double)c->latent;
    const double routed = c->router.rule.top_k * (latent > 0 ? latent : hidden) * (double)c->expert.inner;
    return (Flops){.per_token = 2 * matrices * (routed + hidden * (double)c->shared.inner) + 4 * hidden * latent};
}

static void moe_check_layout(const void *config, Limits *limits) {
    const MoeConfig *c = config;
    limit_ranks(limits, AXIS_EXPERT, c->router.experts, "--num-experts");
    limit_ranks(limits, AXIS_EXPERT_TENSOR, c->expert.inner, "--moe-ffn-hidden-size");
    limit_ranks(limits, AXIS_TENSOR, c->shared.inner, "--moe-shared-expert-intermediate-size");
}

const LayerKind moe_layer = {
    .symbol = 'E',
    .title = "mixture of experts",
    .norm_prefix = "pre_mlp_layernorm.",
    .configure = moe_configure,
    .forward = moe_forward,
    .review = moe_review,
    .flops = moe_flops,
    .check_layout = moe_check_layout,
};
