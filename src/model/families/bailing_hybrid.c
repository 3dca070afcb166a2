/* Ling-V3: KDA with a bounded decay, and gated latent attention. */
#include "model/families/latent.h"

static const char architecture[] = "BailingMoeV3ForCausalLM";
static const char gate_key[] = "gated_attention_proj_granularity_type";

/* Ling-2.5 has the same model_type, but lightning attention. Larger models clamp each block's experts apart. */
static bool read_variant(Arena *arena, const Json *config, Options *options, Error *err) {
    static const char *const limit_keys[] = {"expert_swiglu_limit_list", "share_expert_swiglu_limit_list"};
    Json *architectures = json_get(config, "architectures");
    if (architectures && !strstr(json_line(architectures), architecture)) {
        return user_error(err, "architectures is %s, but in this family braid has only %s.", json_line(architectures),
                          architecture);
    }
    for (size_t i = 0; i < COUNT(limit_keys); i++) {
        Json *limits = json_get(config, limit_keys[i]);
        if (!limits || !strpbrk(json_line(limits), "123456789")) continue;
        return user_error(err, "%s has a limit, but braid can honour only null or zeros there.", limit_keys[i]);
    }
    return true;
}

/* The authors' code reads this sum rather than forming it. */
static void write_variant(const Json *description, Json *config) {
    const int64_t size = json_object_get_int64(json_get(description, "qk-head-dim")) +
                         json_object_get_int64(json_get(description, "qk-pos-emb-head-dim"));
    if (size > 0) config_put(config, "qk_head_dim", json_object_new_int64(size));
}

static bool read_gate(Arena *arena, const Json *config, Options *options, Error *err) {
    Json *stated = json_get(config, gate_key);
    if (!stated) return true;
    const char *name = json_object_get_string(stated);
    const bool headwise = strcmp(name, "head_wise") == 0;
    if (!headwise && strcmp(name, "element_wise") != 0) {
        return user_error(err, "%s is %s; braid knows head_wise, element_wise and null.", gate_key, name);
    }
    return set_from_model(options, "attention-output-gate", "true", err) &&
           set_from_model(options, "gated-attention-proj-granularity", headwise ? "headwise" : "elementwise", err);
}

static void write_gate(const Json *description, Json *config) {
    const char *granularity = json_get_string(description, "gated-attention-proj-granularity");
    const char *name = granularity && strcmp(granularity, "headwise") == 0 ? "head_wise" : "element_wise";
    config_put(config, gate_key, granularity ? json_object_new_string(name) : NULL);
}

static const ConfigCodec variant_codec = {read_variant, write_variant}, gate_codec = {read_gate, write_gate};

static const ConfigRule config[] = {
    {.codec = &variant_codec},
    {"num_hidden_layers", .blocks = {BLOCKS_COUNT, "+E"}},
    {"layer_group_size", .required = ALWAYS, .blocks = {BLOCKS_EVERY_AND_REST, "+K"}},
    {"first_k_dense_replace", .required = ALWAYS, .blocks = {BLOCKS_FIRST, "-E", BLOCK_MLP}},
    {.include = latent_decoder_config},
    {.codec = &latent_rope_codec},
    {.codec = &gate_codec},
    {"num_attention_heads", "linear-num-key-heads"},
    {"num_attention_heads", "linear-num-value-heads"},
    {"head_dim", "linear-key-head-dim", .required = "K"},
    {"head_dim", "linear-value-head-dim"},
    {"short_conv_kernel_size", "linear-conv-kernel-dim", "4"},
    {"no_kda_lora", "kda-low-rank-gates", .required = "K", .negated = true},
    {"kda_safe_gate", "kda-safe-gate"},
    {"kda_lower_bound", "kda-lower-bound"},
    {.include = deepseek_router_config},
    {"num_experts", "num-experts"},
    {"num_shared_experts", .value = "1"},
    {"moe_shared_expert_intermediate_size", "moe-shared-expert-intermediate-size", .required = "E"},
    {"moe_router_enable_expert_bias", .value = "true"},
    {"mtp_use_kda", .value = "false"},
    {"scale_router_input", .value = "false"},
    {"up_proj_norm", .value = "false"},
    {"use_bias", .value = "false"},
    {"use_mla_nope", .value = "false"},
    {"use_nGPT", .value = "false"},
    {"use_qkv_bias", .value = "false"},
    {"value_norm", .value = "false"},
    {0},
};

static const NameRule outer_names[] = {
    {"word_embeddings.weight", "embedding.word_embeddings.weight"},
    {"norm.weight", "decoder.final_norm.weight"},
    {.include = llama_head_names},
    {0},
};

static const NameRule kda_names[] = {
    {"input_layernorm.weight", "input_layernorm.weight"},
    {.include = kda_mixer_names, .under = "attention."},
    {"attention.A_log", "self_attention.A_log"},
    {0},
};

static const NameRule attention_names[] = {
    {"input_layernorm.weight", "input_layernorm.weight"},
    {.include = latent_input_names, .under = "attention."},
    {"attention.g_proj.weight", "self_attention.linear_gate.weight"},
    {"attention.dense.weight", "self_attention.linear_proj.weight"},
    {0},
};

static const NameRule moe_names[] = {
    {.include = routed_expert_names},
    {"mlp.gate.expert_bias", "mlp.router.expert_bias"},
    {.include = shared_experts_names, .under = "mlp.shared_experts."},
    {0},
};

static const LayerNames layers[] = {
    {'K', kda_names}, {'+', attention_names}, {'-', llama_mlp_names}, {'E', moe_names}, {0}};

static const MtpLayout mtp = {
    .count_key = "num_nextn_predict_layers",
    .block = "+E",
    .prefix = "layers.#.",
    .after_decoder = true,
    .names = plain_mtp_names,
    .final_norm = "final_layernorm.weight",
};

const Family bailing_hybrid_family = {
    .model_type = "bailing_hybrid",
    .architecture = architecture,
    .prefix = "model.",
    .symbols_per_block = 2,
    .config = config,
    .names = outer_names,
    .layers = layers,
    .mtp = &mtp,
};
