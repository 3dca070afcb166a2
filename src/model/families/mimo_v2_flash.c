/* MiMo-V2-Flash: full and windowed attention of different shapes, and experts. Keys have transformers' spelling first,
 * and then the authors'. */
#include "model/families/experts.h"
#include "model/families/windows.h"

#define FULL_ROPE "rope_parameters.full_attention."
#define WINDOW_ROPE "rope_parameters.sliding_attention."

static const ConfigRule marks[] = {
    {"num_hidden_layers", .blocks = {BLOCKS_COUNT, "0-"}},
    {"layer_types hybrid_layer_pattern", .required = ALWAYS,
     .blocks = {BLOCKS_NAMED, "0101", .names = "full_attention sliding_attention 0 1"}},
    {0},
};

/* Keys in which windowed layers could differ from the others, but for braid may not. */
static const ConfigRule alike[] = {
    {WINDOW_ROPE "partial_rotary_factor partial_rotary_factor", "rotary-percent", "0.334"},
    {"swa_num_attention_heads", "num-attention-heads"},
    {"swa_head_dim", "kv-channels"},
    {"swa_v_head_dim", "attention-value-head-dim"},
    {0},
};

static bool check_alike(Arena *arena, const Json *config, const Options *options, Error *err) {
    Options *windowed = options_copy(arena, options);
    if (!config_rules_read(arena, alike, config, windowed, err)) return false;
    for (const ConfigRule *rule = alike; rule->key; rule++) {
        Json *own = json_owned(arena, options_value_json(windowed, rule->option));
        Json *full = json_owned(arena, options_value_json(options, rule->option));
        if (json_object_equal(own, full)) continue;
        return user_error(err, "%.*s is %s, but braid can honour only that of the full layers, %s.",
                          (int)strcspn(rule->key, " "), rule->key, json_line(own), json_line(full));
    }
    return true;
}

static bool read_sinks(const Json *config, const char *key, bool usual, const char *option, Options *options,
                       Error *err) {
    Json *stated = json_get(config, key);
    if (stated && !json_object_is_type(stated, json_type_boolean)) {
        return user_error(err, "%s is %s, but must be true or false.", key, json_line(stated));
    }
    const bool learnt = stated ? json_object_get_boolean(stated) : usual;
    return set_from_model(options, option, learnt ? "learnable" : "vanilla", err);
}

/* transformers has no keys for a window's heads and sinks, so they are read and never written. */
static bool read_attention(Arena *arena, const Json *config, Options *options, Error *err) {
    enum { USUAL_WINDOW = 128 };
    int64_t heads = 2 * options_int(options, "num-query-groups");
    const bool unscaled = config_is_null(config, "attention_value_scale");
    return windows_read(arena, marks, config, USUAL_WINDOW, true, options, err) &&
           config_count(config, "swa_num_key_value_heads", INT32_MAX, &heads, err) &&
           set_count_from_model(options, "window-num-query-groups", heads, err) &&
           read_sinks(config, "add_swa_attention_sink_bias", true, "window-softmax-type", options, err) &&
           read_sinks(config, "add_full_attention_sink_bias", false, "softmax-type", options, err) &&
           (!unscaled || set_from_model(options, "attention-value-scale", "1", err)) &&
           check_alike(arena, config, options, err);
}

static void write_attention(const Json *description, Json *config) {
    windows_write(marks, description, config);
    config_rules_write(alike, description, config);
}

static const ConfigCodec attention_codec = {read_attention, write_attention};

static const ConfigRule config[] = {
    {.option = "max-position-embeddings", .value = "131072"},
    {.option = "kv-channels", .value = "192"},
    {.option = "position-embedding-type", .value = "rope"},
    {.option = "window-attn-in-mtp", .value = "true"},
    {.include = decoder_config},
    {"rms_norm_eps layernorm_epsilon", "norm-epsilon", "1e-5"},
    {.include = transformer_blocks},
    {.include = dense_or_sparse_blocks},
    {"moe_layer_freq", .blocks = {BLOCKS_NAMED, "-E", BLOCK_MLP, "0 1"}},

    {.include = attention_config},
    {"num_key_value_heads", "num-query-groups", "4"},
    {"v_head_dim", "attention-value-head-dim", "128"},
    {"attention_value_scale", "attention-value-scale", "0.707"},
    {"attention_bias", "add-qkv-bias", "false"},
    {FULL_ROPE "rope_type rope_parameters.rope_type rope_scaling.rope_type rope_scaling.type", .value = "default"},
    {WINDOW_ROPE "rope_type", .value = "default"},
    {FULL_ROPE "rope_theta rope_parameters.rope_theta rope_theta", "rotary-base", "5000000"},
    {WINDOW_ROPE "rope_theta swa_rope_theta", "window-rotary-base", "10000"},
    {FULL_ROPE "partial_rotary_factor partial_rotary_factor", "rotary-percent", "0.334"},
    {.codec = &attention_codec},

    {.include = deepseek_router_config},
    {"n_shared_experts", .value = "0"},
    {0},
};

static const NameRule attention_names[] = {
    {.include = llama_attention_names},
    {"self_attn.attention_sink_bias self_attn.sinks", "self_attention.core_attention.softmax_offset"},
    {0},
};

static const LayerNames layers[] = {{'*', attention_names}, {'-', llama_mlp_names}, {'E', deepseek_moe_names}, {0}};

static const NameRule mtp_mlp_names[] = {
    {"pre_mlp_layernorm.weight post_attention_layernorm.weight", "mlp.linear_fc1.layer_norm_weight"},
    {"mlp.gate_proj.weight", "mlp.linear_fc1.weight", "gate"},
    {"mlp.up_proj.weight", "mlp.linear_fc1.weight", "up"},
    {"mlp.down_proj.weight", "mlp.linear_fc2.weight"},
    {0},
};

static const LayerNames mtp_layers[] = {{'-', mtp_mlp_names}, {0}};

static const MtpLayout mtp = {
    .count_key = "num_nextn_predict_layers",
    .block = "*-",
    .prefix = "mtp.layers.#.",
    .names = plain_mtp_names,
    .final_norm = "final_layernorm.weight",
    .layers = mtp_layers,
};

const Family mimo_v2_flash_family = {
    .model_type = "mimo_v2_flash",
    .architecture = "MiMoV2FlashForCausalLM",
    .prefix = "model.",
    .symbols_per_block = 2,
    .config = config,
    .names = llama_outer_names,
    .layers = layers,
    .mtp = &mtp,
};
