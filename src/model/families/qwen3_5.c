/* Qwen3.5, alone or in its vision-language wrapper: Gated DeltaNet and gated attention, with zero-centred norms. */
#include "model/families/common.h"

static bool read_layer_types(Arena *arena, const Json *config, Options *options, Error *err) {
    int64_t blocks = 0, interval = 4;
    if (!config_count(config, "num_hidden_layers", MAX_BLOCKS, &blocks, err) ||
        !config_count(config, "full_attention_interval", MAX_BLOCKS, &interval, err)) {
        return false;
    }
    const Json *types = json_get(config, "layer_types");
    if (types && (!json_object_is_type(types, json_type_array) || (int64_t)json_object_array_length(types) != blocks)) {
        return user_error(err, "layer_types must list the %lld blocks of num_hidden_layers.", (long long)blocks);
    }
    char *pattern = ARENA_ARRAY(arena, char, 2 * blocks + 1);
    for (int64_t i = 0; i < blocks; i++) {
        const char *type = (i + 1) % interval ? "\"linear_attention\"" : "\"full_attention\"";
        if (types) type = json_line(json_object_array_get_idx(types, (size_t)i));
        const bool recurrent = strcmp(type, "\"linear_attention\"") == 0;
        if (!recurrent && strcmp(type, "\"full_attention\"") != 0) {
            return user_error(err, "layer_types has %s; braid knows linear_attention and full_attention here.", type);
        }
        pattern[2 * i] = recurrent ? 'G' : '*';
        pattern[2 * i + 1] = '-';
    }
    return set_from_model(options, "hybrid-layer-pattern", pattern, err);
}

static void write_layer_types(const Json *description, Json *config) {
    const char *pattern = json_get_string(description, "hybrid-layer-pattern");
    Json *types = json_object_new_array();
    for (size_t i = 0; i + 1 < strlen(pattern); i += 2) {
        json_object_array_add(types, json_object_new_string(pattern[i] == 'G' ? "linear_attention" : "full_attention"));
    }
    transformer_blocks_codec.write(description, config);
    json_object_object_add(config, "layer_types", types);
}

static const ConfigCodec layer_types_codec = {read_layer_types, write_layer_types};

static const ConfigRule config[] = {
    {.option = "max-position-embeddings", .value = "32768"},
    {.option = "kv-channels", .value = "256"},
    {.option = "rotary-percent", .value = "0.25"},
    {.option = "qk-layernorm", .value = "true"},
    {.option = "attention-output-gate", .value = "true"},
    {.option = "apply-layernorm-1p", .value = "true"},
    {.option = "linear-plain-out-norm", .value = "true"},
    {.include = llama_like_config},
    {.codec = &layer_types_codec},
    {.codec = &partial_rope_codec},
    {"attn_output_gate", .value = "true"},
    {"linear_num_key_heads", "linear-num-key-heads"},
    {"linear_num_value_heads", "linear-num-value-heads"},
    {"linear_key_head_dim", "linear-key-head-dim"},
    {"linear_value_head_dim", "linear-value-head-dim"},
    {"linear_conv_kernel_dim", "linear-conv-kernel-dim"},
    {0},
};

static const NameRule delta_names[] = {
    {"input_layernorm.weight", "self_attention.in_proj.layer_norm_weight"},
    {"linear_attn.in_proj_qkv.weight", "self_attention.in_proj.weight", "query key value"},
    {"linear_attn.in_proj_z.weight", "self_attention.in_proj.weight", "z"},
    {"linear_attn.in_proj_b.weight", "self_attention.in_proj.weight", "beta"},
    {"linear_attn.in_proj_a.weight", "self_attention.in_proj.weight", "alpha"},
    {"linear_attn.conv1d.weight", "self_attention.conv1d.weight"},
    {"linear_attn.dt_bias", "self_attention.dt_bias"},
    {"linear_attn.A_log", "self_attention.A_log"},
    {"linear_attn.norm.weight", "self_attention.out_norm.weight"},
    {"linear_attn.out_proj.weight", "self_attention.out_proj.weight"},
    {0},
};

static const LayerNames layers[] = {{'G', delta_names}, {'*', llama_attention_names}, {'-', llama_mlp_names}, {0}};

const Family qwen3_5_family = {
    .model_type = "qwen3_5_text",
    .architecture = "Qwen3_5ForCausalLM",
    .wrapper_type = "qwen3_5",
    .prefix = "model.",
    .wrapped_prefix = "model.language_model.",
    .symbols_per_block = 2,
    .config = config,
    .names = llama_outer_names,
    .layers = layers,
};
