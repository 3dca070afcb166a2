/* Grouped-query softmax attention, with optional norms on q and k, a rotary embedding, a sliding window, sinks and an
 * output gate. */
#include "graph/ops/attention.h"

#include <math.h>

#include "base/log.h"
#include "graph/ops/activate.h"
#include "graph/ops/combine.h"
#include "graph/ops/rope.h"
#include "layers/qk_clip.h"
#include "layers/rotary.h"
#include "layers/window.h"

typedef enum Sinks { SINKS_NONE, SINKS_ZERO, SINKS_LEARNT } Sinks;

typedef struct AttentionConfig {
    int64_t heads, kv_heads, head_dim, value_dim, window;
    Sinks sinks;
    bool qk_norm, output_gate, qkv_bias, output_bias;
    NormConfig norm;
    Rotary rotary;
    float value_scale, dropout;
} AttentionConfig;

static int64_t count_kv_heads(Settings *settings, int64_t heads) {
    int64_t kv_heads = options_int(settings->options, "num-query-groups");
    if (!options_switch(settings->options, "group-query-attention")) {
        if (options_given(settings->options, "num-query-groups") && kv_heads != heads &&
            !json_get(settings->description, "num-query-groups")) {
            log_warning("--num-query-groups has no effect without --group-query-attention, as in Megatron.");
        }
        kv_heads = heads;
    }
    settle_switch(settings, "group-query-attention", true);
    settings_check_divides(settings, "num-query-groups", kv_heads, "num-attention-heads", heads);
    return settle_int(settings, "num-query-groups", kv_heads);
}

/* A windowed layer reads the option for such layers, if that has a value. */
static const char *own_option(const Settings *settings, const AttentionConfig *c, const char *name) {
    const char *windowed = arena_printf(settings->arena, "window-%s", name);
    return c->window > 0 && options_has(settings->options, windowed) ? windowed : name;
}

static Sinks configure_sinks(Settings *settings, const char *option) {
    if (setting_is(settings, option, "learnable")) return SINKS_LEARNT;
    return setting_is(settings, option, "off-by-one") ? SINKS_ZERO : SINKS_NONE;
}

static const void *attention_configure(Settings *settings, const SharedConfig *shared, LayerPlace place) {
    AttentionConfig *c = ARENA_NEW(settings->arena, AttentionConfig);
    c->heads = setting_required(settings, "num-attention-heads", "attention");
    c->window = window_configure(settings, place);
    c->kv_heads = count_kv_heads(settings, c->heads);
    if (c->window > 0 && options_has(settings->options, "window-num-query-groups")) {
        c->kv_heads = setting_int(settings, "window-num-query-groups", 0);
        settings_check_divides(settings, "window-num-query-groups", c->kv_heads, "num-attention-heads", c->heads);
    }
    if (!options_has(settings->options, "kv-channels")) {
        settings_check_divides(settings, "num-attention-heads", c->heads, "hidden-size", shared->hidden);
    }
    c->head_dim = setting_int(settings, "kv-channels", shared->hidden / c->heads);
    c->value_dim = setting_int(settings, "attention-value-head-dim", c->head_dim);
    c->value_scale = (float)setting_number(settings, "attention-value-scale", 0);
    c->sinks = configure_sinks(settings, own_option(settings, c, "softmax-type"));
    c->qk_norm = setting_switch(settings, "qk-layernorm");
    c->output_gate = setting_switch(settings, "attention-output-gate");
    c->qkv_bias = shared->qkv_bias;
    c->output_bias = shared->attention_output_bias;
    c->norm = shared->norm;
    c->norm.role = ROLE_QK_NORM;
    c->rotary = rotary_configure(settings, c->head_dim, own_option(settings, c, "rotary-base"));
    c->dropout = (float)setting_number(settings, "attention-dropout", 0);
    return c;
}

static Tensor *place_heads(Scope *s, const AttentionConfig *c, Tensor *x, const char *norm_prefix, const Batch *batch) {
    RopeInputs inputs = {
        .head_dim = c->head_dim, .turns = rotary_turns(s, &c->rotary, batch), .interleaved = c->rotary.interleaved};
    NormWeights norm;
    if (c->qk_norm) {
        norm = norm_weights(s, norm_prefix, c->head_dim, c->norm);
        inputs.norm = &norm;
    }
    /* The projection is kept in any case, and a GPU has more speed than memory to spare. */
    return rope(scope_transient(s, !s->graph->params->device->is_host), x, &inputs, batch);
}

static Tensor *sink_logits(Scope *s, const AttentionConfig *c) {
    if (c->sinks == SINKS_NONE) return NULL;
    if (c->sinks == SINKS_ZERO) return buffer_tensor(scope_root(s->graph), "zero sinks", 1, c->heads, DTYPE_F32);
    return param(s, "core_attention.softmax_offset", .shape = {c->heads}, .shard = SHARD_ROWS, .fp32 = true);
}

/* With more ranks than KV heads, each has projected only part of one, and takes the whole of its queries' own. */
static Tensor *own_kv_heads(Scope *s, const AttentionConfig *c, Tensor *x) {
    const Group *ranks = tensor_group(s);
    if (ranks->size <= c->kv_heads) return x;
    const int64_t all = width(x) * ranks->size, size = all / c->kv_heads;
    return columns(s, sum_everywhere(s, among_columns(s, x, all)), ranks->rank * c->kv_heads / ranks->size * size,
                   size);
}

static Tensor *attention_forward(Scope *s, const void *config, Tensor *x, const Batch *batch) {
    const AttentionConfig *c = config;
    enum { Q, GATE, K, V, SECTIONS };
    const Section fused[SECTIONS] = {{"query", c->heads * c->head_dim, c->heads},
                                     {"gate", c->output_gate ? c->heads * c->value_dim : 0, c->heads},
                                     {"key", c->kv_heads * c->head_dim, c->kv_heads},
                                     {"value", c->kv_heads * c->value_dim, c->kv_heads}};
    s = scope_child(s, "self_attention");

    Tensor *p = project(s, "linear_qkv", x, c->qkv_bias, .rows = {fused, SECTIONS}, .interleave = "key",
                        .shard = SHARD_ROWS, .muon = MUON_AS_QKV);
    AttentionInputs inputs = {
        .v = scaled(s, own_kv_heads(s, c, section(s, p, V)), c->value_scale),
        .sinks = sink_logits(s, c),
        .window = c->window,
        .heads = tensor_share(s, c->heads),
        .kv_heads = ceil_div(c->kv_heads, tensor_group(s)->size),
        .scale = 1 / sqrtf((float)c->head_dim),
        .dropout = c->dropout,
    };
    inputs.q = place_heads(s, c, section(s, p, Q), "q_layernorm.", batch);
    inputs.k = place_heads(s, c, own_kv_heads(s, c, section(s, p, K)), "k_layernorm.", batch);
    Tensor *o = attention(scope_part(s, "core_attn"), &inputs, batch);
    if (c->output_gate) o = activate(s, ACT_SIGMOID, section(s, p, GATE), o, 0);
    return project(s, "linear_proj", o, c->output_bias, .shape = {width(x)}, .shard = SHARD_COLUMNS,
                   .init = INIT_OUTPUT);
}

static bool attention_review(const void *config, const Review *review, Error *err) {
    static const char fused[] = "self_attention.linear_qkv.weight";
    const AttentionConfig *c = config;
    const int64_t queries = c->heads * c->head_dim, gates = c->output_gate ? c->heads * c->value_dim : 0;
    const ClippedRows rows[] = {{fused, 0, queries / c->kv_heads, queries / c->kv_heads, CLIP_QUERIES},
                                {fused, queries + gates, c->head_dim, c->head_dim, CLIP_KEYS}};
    review_logits(review, &(QkClip){c->heads, c->kv_heads, rows, COUNT(rows)});
    return true;
}

static void attention_check_layout(const void *config, Limits *limits) {
    const AttentionConfig *c = config;
    limit_ranks(limits, AXIS_TENSOR, c->heads, "--num-attention-heads");
    limit_ranks(limits, AXIS_TENSOR, c->kv_heads, "--num-query-groups", .or_multiple = true);
    limit_ranks(limits, AXIS_TENSOR, c->kv_heads * c->head_dim, "the channels of all key heads");
    limit_ranks(limits, AXIS_TENSOR, c->kv_heads * c->value_dim, "the channels of all value heads");
}

const LayerKind attention_layer = {
    .symbol = '*',
    .title = "attention",
    .norm_prefix = "self_attention.linear_qkv.layer_norm_",
    .configure = attention_configure,
    .forward = attention_forward,
    .review = attention_review,
    .check_layout = attention_check_layout,
};
