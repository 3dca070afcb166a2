/* Mamba-2, and Codestral Mamba. As in transformers, the gated norm spans all channels, whatever n_groups is. */
#include "model/families/mamba.h"

static bool read_layers(Arena *arena, const Json *config, Options *options, Error *err) {
    int64_t layers = 0, expand = 2;
    if (!config_count(config, "num_hidden_layers", MAX_BLOCKS, &layers, err) ||
        !config_count(config, "expand", INT32_MAX, &expand, err)) {
        return false;
    }
    const int64_t inner = options_int(options, "mamba-num-heads") * options_int(options, "mamba-head-dim");
    const int64_t expanded = expand * options_int(options, "hidden-size");
    if (expanded > 0 && expanded != inner) {
        return user_error(err, "expand times hidden_size is %lld, but num_heads times head_dim is %lld.",
                          (long long)expanded, (long long)inner);
    }
    char *pattern = ARENA_ARRAY(arena, char, layers + 1);
    memset(pattern, 'M', (size_t)layers);
    return set_from_model(options, "hybrid-layer-pattern", pattern, err);
}

static void write_layers(const Json *description, Json *config) {
    const size_t layers = strlen(json_get_string(description, "hybrid-layer-pattern"));
    const int64_t heads = json_object_get_int64(json_get(description, "mamba-num-heads"));
    const int64_t inner = heads * json_object_get_int64(json_get(description, "mamba-head-dim"));
    const int64_t hidden = json_object_get_int64(json_get(description, "hidden-size"));
    config_put(config, "num_hidden_layers", json_object_new_int64((int64_t)layers));
    config_put(config, "expand", json_object_new_int64(inner / hidden));
}

static const ConfigCodec layers_codec = {read_layers, write_layers};

static const ConfigRule config[] = {
    {.option = "fp32-residual-connection", .value = "true"},
    {.option = "init-method-std", .value = "0.1"},
    {.option = "mamba-norm-groups", .value = "1"},
    {.include = mamba_like_config},
    {"hidden_act", .value = "silu"},
    {"rms_norm", .value = "true"},
    {"num_heads", "mamba-num-heads", "128"},
    {"head_dim", "mamba-head-dim", "64"},
    {"state_size", "mamba-state-dim", "128"},
    {.codec = &layers_codec},
    {0},
};

static const NameRule outer_names[] = {{.include = mamba_body_names}, {.include = llama_head_names}, {0}};

static const LayerNames layers[] = {{'M', mamba_names}, {0}};

const Family mamba2_family = {
    .model_type = "mamba2",
    .architecture = "Mamba2ForCausalLM",
    .prefix = "backbone.",
    .symbols_per_block = 1,
    .config = config,
    .names = outer_names,
    .layers = layers,
    .refused_by_peft = "out_proj",
};
