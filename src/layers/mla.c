/* Multi-head latent attention (DeepSeek-V2, 2024). Keys and values, and perhaps queries, come from a narrow latent. The
 * rotary channels of the key bypass it, and all heads share them. */
#include <math.h>

#include "graph/ops/activate.h"
#include "graph/ops/attention.h"
#include "graph/ops/join_heads.h"
#include "graph/ops/rope.h"
#include "layers/qk_clip.h"
#include "layers/rotary.h"

typedef struct MlaConfig {
    int64_t hidden, heads, plain_dim, rotary_dim, value_dim;
    int64_t query_rank; /* 0: queries have no latent */
    int64_t kv_rank;
    int64_t gate_width; /* 0: no gate */
    bool latent_norms, output_bias;
    NormConfig norm;
    Rotary rotary;
    float scale, dropout;
} MlaConfig;

static Rotary configure_rotary(Settings *settings, int64_t rotary_dim) {
    if (setting_is(settings, "rope-type", "none")) return (Rotary){0};
    const bool yarn = setting_is(settings, "rope-type", "yarn");
    const double share = yarn ? 1 : setting_number(settings, "rotary-percent", 0);
    Rotary rotary = rotary_angles(settings, rotary_dim, share, setting_number(settings, "rotary-base", 0), yarn);
    rotary.interleaved = !setting_switch(settings, "mla-rotary-halves");
    return rotary;
}

static const void *mla_configure(Settings *settings, const SharedConfig *shared, LayerPlace place) {
    MlaConfig *c = ARENA_NEW(settings->arena, MlaConfig);
    c->hidden = shared->hidden;
    c->heads = setting_required(settings, "num-attention-heads", "latent attention");
    c->plain_dim = setting_int(settings, "qk-head-dim", 0);
    c->rotary_dim = setting_int(settings, "qk-pos-emb-head-dim", 0);
    c->value_dim = setting_int(settings, "v-head-dim", 0);
    c->query_rank = setting_int(settings, "q-lora-rank", 0);
    c->kv_rank = setting_int(settings, "kv-lora-rank", 0);
    if (setting_switch(settings, "attention-output-gate")) {
        const bool headwise = setting_is(settings, "gated-attention-proj-granularity", "headwise");
        c->gate_width = c->heads * (headwise ? 1 : c->value_dim);
    }
    c->output_bias = shared->attention_output_bias;
    c->latent_norms = setting_switch(settings, "qk-layernorm");
    c->norm = shared->norm;
    if (c->latent_norms) {
        const double eps = options_number(settings->options, "norm-epsilon");
        c->norm.eps = (float)setting_number(settings, "mla-norm-epsilon", eps);
    }
    c->rotary = configure_rotary(settings, c->rotary_dim);
    const double magnitude = yarn_magnitude(setting_number(settings, "rotary-scaling-factor", 0),
                                            setting_number(settings, "mscale-all-dim", 0));
    c->scale = (float)(magnitude * magnitude / sqrt((double)(c->plain_dim + c->rotary_dim)));
    c->dropout = (float)setting_number(settings, "attention-dropout", 0);
    return c;
}

static Tensor *normalise_latent(Scope *s, const MlaConfig *c, const char *prefix, Tensor *latent) {
    if (!c->latent_norms) return latent;
    const NormWeights norm = norm_weights(s, prefix, width(latent), c->norm);
    return add_norm(s, &latent, NULL, &norm);
}

/* Turns the last rotary_dim channels of each head. */
static Tensor *turn(Scope *s, const MlaConfig *c, Tensor *x, int64_t head_dim, const Batch *batch) {
    const RopeInputs inputs = {.head_dim = head_dim,
                               .first = head_dim - c->rotary_dim,
                               .turns = rotary_turns(s, &c->rotary, batch),
                               .interleaved = c->rotary.interleaved};
    return rope(s, x, &inputs, batch);
}

static Tensor *queries(Scope *s, const MlaConfig *c, Tensor *x, const Batch *batch) {
    const int64_t head_dim = c->plain_dim + c->rotary_dim;
    Scope *up = scope_part(s, "mla_up_proj");
    if (c->query_rank > 0) {
        x = project(s, "linear_q_down_proj", x, false, .shape = {c->query_rank});
        x = normalise_latent(up, c, "linear_q_up_proj.layer_norm_", x);
    }
    Tensor *q = project(up, c->query_rank > 0 ? "linear_q_up_proj" : "linear_q_proj", x, false,
                        .shape = {c->heads * head_dim}, .shard = SHARD_ROWS);
    return turn(up, c, q, head_dim, batch);
}

/* The up-projection gives all keys and then all values, so that attention reads the values where they lie. */
static void keys_and_values(Scope *s, const MlaConfig *c, Tensor *x, AttentionInputs *inputs, const Batch *batch) {
    enum { K, V, SECTIONS };
    const Section fused[SECTIONS] = {{"key", c->heads * c->plain_dim, c->heads},
                                     {"value", c->heads * c->value_dim, c->heads}};
    Scope *up = scope_part(s, "mla_up_proj");
    Tensor *down = project(s, "linear_kv_down_proj", x, false, .shape = {c->kv_rank + c->rotary_dim});
    Tensor *latent = normalise_latent(up, c, "linear_kv_up_proj.layer_norm_", columns(s, down, 0, c->kv_rank));
    Tensor *kv = project(up, "linear_kv_up_proj", latent, false, .rows = {fused, SECTIONS}, .interleave = "key",
                         .shard = SHARD_ROWS);
    Tensor *shared_key = turn(up, c, columns(s, down, c->kv_rank, c->rotary_dim), c->rotary_dim, batch);
    inputs->k = join_heads(up, section(s, kv, K), shared_key, inputs->heads);
    inputs->v = section(s, kv, V);
}

static Tensor *mla_forward(Scope *s, const void *config, Tensor *x, const Batch *batch) {
    const MlaConfig *c = config;
    s = scope_child(s, "self_attention");

    const int64_t heads = tensor_share(s, c->heads);
    AttentionInputs inputs = {.heads = heads, .kv_heads = heads, .scale = c->scale, .dropout = c->dropout};
    inputs.q = queries(s, c, x, batch);
    keys_and_values(s, c, x, &inputs, batch);
    Tensor *o = attention(scope_part(s, "core_attn"), &inputs, batch);
    if (c->gate_width > 0) {
        Tensor *gate = project(s, "linear_gate", x, false, .shape = {c->gate_width}, .shard = SHARD_ROWS);
        o = activate(s, ACT_SIGMOID, gate, o, 0);
    }
    return project(s, "linear_proj", o, c->output_bias, .shape = {width(x)}, .shard = SHARD_COLUMNS,
                   .init = INIT_OUTPUT);
}

/* All heads share the rotary key, so a head's rotary queries take its whole clip. */
static bool mla_review(const void *config, const Review *review, Error *err) {
    const MlaConfig *c = config;
    const char *q =
        c->query_rank > 0 ? "self_attention.linear_q_up_proj.weight" : "self_attention.linear_q_proj.weight";
    const int64_t head_dim = c->plain_dim + c->rotary_dim;
    const ClippedRows rows[] = {{q, 0, head_dim, c->plain_dim, CLIP_QUERIES},
                                {q, c->plain_dim, head_dim, c->rotary_dim, CLIP_ALONE},
                                {"self_attention.linear_kv_up_proj.weight", 0, c->plain_dim, c->plain_dim, CLIP_KEYS}};
    review_logits(review, &(QkClip){c->heads, c->heads, rows, COUNT(rows)});
    return true;
}

/* Megatron counts one multiply-add for each channel of a latent, with a norm there or without. */
static Flops mla_flops(const void *config) {
    const MlaConfig *c = config;
    const int64_t h = c->hidden, keys = c->heads * (c->plain_dim + c->rotary_dim), values = c->heads * c->value_dim;
    const int64_t q = c->query_rank > 0 ? c->query_rank * (h + keys + 1) : h * keys;
    const int64_t kv = c->kv_rank * (h + c->heads * c->plain_dim + values + 1) + h * c->rotary_dim;
    return (Flops){2.0 * (double)(q + kv + h * (values + c->gate_width)), (double)(keys + values)};
}

static void mla_check_layout(const void *config, Limits *limits) {
    const MlaConfig *c = config;
    limit_ranks(limits, AXIS_TENSOR, c->heads, "--num-attention-heads");
}

const LayerKind mla_layer = {
    .symbol = '+',
    .title = "latent attention",
    .norm_prefix = "input_layernorm.",
    .configure = mla_configure,
    .forward = mla_forward,
    .review = mla_review,
    .flops = mla_flops,
    .check_layout = mla_check_layout,
};
