/* DeepSeek-V4's attention. One vector a token is both key and value, for all heads. W sees a window of those. H also
 * sees all earlier entries, each pooled from many tokens. C has one for every few, and an indexer picks among them. */
#include "graph/ops/compressed.h"

#include <math.h>

#include "graph/ops/block_linear.h"
#include "graph/ops/rope.h"
#include "layers/rotary.h"

typedef struct Indexer {
    int64_t heads, head_dim;
    int64_t chosen; /* 0: no indexer */
} Indexer;

typedef struct CompressedConfig {
    int64_t heads, head_dim, query_rank, window, output_groups, output_rank;
    int64_t ratio, pooled_windows; /* 0: no entries */
    Indexer indexer;
    NormConfig norm;
    Rotary rotary, back;
    bool output_bias;
    float dropout;
} CompressedConfig;

static void check_turning(Settings *settings, const CompressedConfig *c, const char *size_option, int64_t size) {
    settings_check(settings, c->rotary.channels <= size,
                   "--qk-pos-emb-head-dim is %lld, but in W, C and H those channels are part of --%s, which is %lld.",
                   (long long)c->rotary.channels, size_option, (long long)size);
}

/* Only layers with entries are stretched by YaRN, and never in magnitude, since their output is turned back. */
static void configure_rotary(Settings *settings, CompressedConfig *c) {
    if (options_is(settings->options, "rope-type", "none")) {
        settle_text(settings, "rope-type", "none"); /* W makes no other difference between the types */
        return;
    }
    const bool yarn = c->ratio > 0 && setting_is(settings, "rope-type", "yarn");
    const double base = setting_number(settings, c->ratio > 0 ? "csa-compress-rotary-base" : "rotary-base", 0);
    c->rotary = rotary_frequencies(settings, setting_int(settings, "qk-pos-emb-head-dim", 0), 1, base, yarn);
    check_turning(settings, c, "v-head-dim", c->head_dim);

    double *negated = ARENA_ARRAY(settings->arena, double, c->rotary.channels / 2);
    for (int64_t i = 0; i < c->rotary.channels / 2; i++) negated[i] = -c->rotary.frequencies[i];
    c->back = c->rotary;
    c->back.frequencies = negated;
}

static CompressedConfig *configure(Settings *settings, const SharedConfig *shared, int64_t ratio, int64_t windows) {
    CompressedConfig *c = ARENA_NEW(settings->arena, CompressedConfig);
    *c = (CompressedConfig){.ratio = ratio, .pooled_windows = windows, .output_bias = shared->attention_output_bias};
    c->heads = setting_required(settings, "num-attention-heads", "a W, C or H layer");
    c->query_rank = setting_int(settings, "q-lora-rank", 0);
    if (c->query_rank == 0) c->query_rank = ceil_div(shared->hidden, 4); /* not noted, or a + layer would take it too */
    c->head_dim = setting_int(settings, "v-head-dim", 0);
    c->window = setting_int(settings, "csa-window-size", 0);
    c->output_groups = setting_int(settings, "o-groups", 0);
    c->output_rank = setting_int(settings, "o-lora-rank", 0);
    settings_check(settings, c->heads * c->head_dim % c->output_groups == 0,
                   "--o-groups is %lld, which does not divide the %lld channels of all heads (--num-attention-heads "
                   "times --v-head-dim).",
                   (long long)c->output_groups, (long long)c->heads * c->head_dim);
    c->norm = (NormConfig){.zero_centred = shared->norm.zero_centred, .eps = shared->norm.eps};
    c->dropout = (float)setting_number(settings, "attention-dropout", 0);
    configure_rotary(settings, c);
    return c;
}

static const void *window_configure(Settings *settings, const SharedConfig *shared, LayerPlace place) {
    return configure(settings, shared, 0, 0);
}

static const void *heavy_configure(Settings *settings, const SharedConfig *shared, LayerPlace place) {
    return configure(settings, shared, setting_int(settings, "hca-compress-ratio", 0), 1);
}

static const void *sparse_configure(Settings *settings, const SharedConfig *shared, LayerPlace place) {
    CompressedConfig *c = configure(settings, shared, setting_int(settings, "csa-compress-ratio", 0), 2);
    c->indexer.heads = setting_required(settings, "dsa-indexer-n-heads", "a C layer");
    c->indexer.head_dim = setting_required(settings, "dsa-indexer-head-dim", "a C layer");
    c->indexer.chosen = setting_required(settings, "dsa-indexer-topk", "a C layer");
    check_turning(settings, c, "dsa-indexer-head-dim", c->indexer.head_dim);
    return c;
}

/* Turns the last channels of each head, after the optional norm. */
static Tensor *turn(Scope *s, const Rotary *rotary, Tensor *x, int64_t head_dim, const NormWeights *norm,
                    const Batch *batch) {
    const RopeInputs inputs = {.head_dim = head_dim,
                               .first = head_dim - rotary->channels,
                               .turns = rotary_turns(s, rotary, batch),
                               .interleaved = true,
                               .norm = norm};
    return rope(s, x, &inputs, batch);
}

static Entries compressor(Scope *s, const CompressedConfig *c, Tensor *x, int64_t size, const Batch *batch) {
    const int64_t pooled = c->pooled_windows * size;
    const Section fused[] = {{"value", pooled}, {"gate", pooled}};
    s = scope_child(s, "compressor");
    Tensor *p = project(s, "linear_wkv_wgate", x, false, .rows = {fused, COUNT(fused)}, .muon = MUON_BY_SECTION);
    Tensor *bias = param(s, "ape", .shape = {c->ratio, pooled}, .init = INIT_ZEROS, .fp32 = true);
    const NormWeights norm = norm_weights(s, "norm.", size, c->norm);

    Entries entries = compress(s, p, bias, c->pooled_windows, batch);
    Batch of_entries = *batch;
    of_entries.positions = entries.positions;
    entries.rows = turn(s, &c->rotary, entries.rows, size, &norm, &of_entries);
    return entries;
}

/* No gradient reaches the indexer's weights, so decay would only wear them away. */
static Tensor *index_entries(Scope *s, const CompressedConfig *c, Tensor *x, Tensor *latent, const Batch *batch) {
    const Indexer *indexer = &c->indexer;
    const ParamStore *params = s->graph->params;
    const int64_t first_param = params->list.count;
    s = scope_child(s, "indexer");
    Tensor *q = project(s, "linear_wq_b", latent, false, .shape = {indexer->heads * indexer->head_dim});
    q = turn(s, &c->rotary, q, indexer->head_dim, NULL, batch);
    Tensor *weights = project(s, "linear_weights_proj", x, false, .shape = {indexer->heads});
    const Entries keys = compressor(s, c, x, indexer->head_dim, batch);
    for (int64_t i = first_param; i < params->list.count; i++) params->list.items[i]->decays = false;
    return select_entries(s, q, weights, keys, indexer->chosen, batch);
}

static Tensor *compressed_forward(Scope *s, const void *config, Tensor *x, const Batch *batch) {
    const CompressedConfig *c = config;
    const int64_t size = c->head_dim, queries = c->heads * size;
    s = scope_child(s, "self_attention");
    Scope *core = scope_child(s, "core_attention"), *up = scope_part(s, "mla_up_proj");
    NormConfig of_queries = c->norm;
    of_queries.role = ROLE_QK_NORM;
    const NormWeights latent_norm = norm_weights(s, "q_layernorm.", c->query_rank, of_queries);
    const NormWeights kv_norm = norm_weights(s, "kv_layernorm.", size, c->norm), head_norm = {.eps = c->norm.eps};

    SparseInputs inputs = {.window = c->window, .scale = 1 / sqrtf((float)size), .dropout = c->dropout};
    Tensor *down = project(s, "linear_q_down_proj", x, false, .shape = {c->query_rank});
    Tensor *latent = add_norm(up, &down, NULL, &latent_norm);
    s->graph->convention.per_token += 2.0 * (double)(c->query_rank + size); /* Megatron counts the two norms */
    Tensor *q = project(up, "linear_q_up_proj", latent, false, .shape = {queries}, .shard = SHARD_ROWS);
    inputs.q = turn(up, &c->rotary, q, size, &head_norm, batch);
    inputs.tokens = turn(s, &c->rotary, project(s, "linear_kv_proj", x, false, .shape = {size}), size, &kv_norm, batch);
    inputs.sinks = param(core, "attn_sink", .shape = {c->heads}, .shard = SHARD_ROWS, .init = INIT_ZEROS, .fp32 = true);
    if (c->ratio > 0) inputs.entries = compressor(core, c, x, size, batch);
    if (c->indexer.chosen > 0) inputs.chosen = index_entries(core, c, x, latent, batch);
    Tensor *o = sparse_attention(scope_part(core, "core_attn"), &inputs, batch);

    /* The values were turned too. Turning back is cheap to repeat, and `o` is kept anyway. */
    o = turn(scope_transient(s, true), &c->back, o, size, NULL, batch);
    Tensor *blocks = param(s, "linear_o_group_proj.weight", .shard = SHARD_ROWS,
                           .shape = {c->output_groups * c->output_rank, queries / c->output_groups});
    return project(s, "linear_proj", block_linear(s, o, blocks), c->output_bias, .shape = {width(x)},
                   .shard = SHARD_COLUMNS, .init = INIT_OUTPUT);
}

static void check_layout(const void *config, Limits *limits) {
    const CompressedConfig *c = config;
    limit_ranks(limits, AXIS_TENSOR, c->heads, "--num-attention-heads");
    limit_ranks(limits, AXIS_TENSOR, c->output_groups, "--o-groups");
}

const LayerKind window_layer = {
    .symbol = 'W',
    .title = "DeepSeek-V4 window",
    .norm_prefix = "input_layernorm.",
    .configure = window_configure,
    .forward = compressed_forward,
    .check_layout = check_layout,
    .hides_logits = true,
};

const LayerKind sparse_layer = {
    .symbol = 'C',
    .title = "compressed sparse attention",
    .norm_prefix = "input_layernorm.",
    .configure = sparse_configure,
    .forward = compressed_forward,
    .check_layout = check_layout,
    .hides_logits = true,
};

const LayerKind heavy_layer = {
    .symbol = 'H',
    .title = "heavily compressed attention",
    .norm_prefix = "input_layernorm.",
    .configure = heavy_configure,
    .forward = compressed_forward,
    .check_layout = check_layout,
    .hides_logits = true,
};
