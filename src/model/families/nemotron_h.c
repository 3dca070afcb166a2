/* Nemotron-H and Nemotron 3: Mamba-2, attention without positions, and ungated MLPs and experts, in any order. */
#include "model/families/experts.h"
#include "model/families/mamba.h"

/* Of a symbol's names, the first is written. */
static const struct {
    char symbol;
    const char *name;
} kinds[] = {
    {'M', "linear_attention"}, {'*', "full_attention"}, {'-', "mlp"}, {'E', "moe"}, {'M', "mamba"}, {'*', "attention"},
};

/* A run of layers is stated as a list of names, or as symbols. */
typedef struct Stack {
    const char *list_key, *pattern_key, *option, *usual;
} Stack;

static const Stack decoder = {"layers_block_type", "hybrid_override_pattern", "hybrid-layer-pattern", "ME*-"};
static const Stack depth = {"mtp_layers_block_type", "mtp_hybrid_override_pattern", "mtp-hybrid-override-pattern",
                            "*E"};

static bool read_list(Arena *arena, const Stack *stack, Json *list, Options *options, Error *err) {
    const size_t count = json_length(list);
    if (count == 0) return user_error(err, "%s must list the layers.", stack->list_key);
    char *pattern = ARENA_ARRAY(arena, char, count + 1);
    for (size_t i = 0; i < count; i++) {
        Json *entry = json_object_array_get_idx(list, i);
        for (size_t kind = 0; entry && kind < COUNT(kinds); kind++) {
            if (strcmp(kinds[kind].name, json_object_get_string(entry)) == 0) pattern[i] = kinds[kind].symbol;
        }
        if (pattern[i]) continue;
        return user_error(err, "%s has %s; in this family braid knows linear_attention, full_attention, mlp and moe.",
                          stack->list_key, json_line(entry));
    }
    return set_from_model(options, stack->option, pattern, err);
}

static bool read_stack(Arena *arena, const Stack *stack, const Json *config, Options *options, Error *err) {
    Json *list = json_get(config, stack->list_key), *stated = json_get(config, stack->pattern_key);
    if (list) return read_list(arena, stack, list, options, err);
    const char *pattern = stated ? json_object_get_string(stated) : stack->usual;
    if (pattern[strspn(pattern, "M*-E")] == '\0') return set_from_model(options, stack->option, pattern, err);
    return user_error(err, "%s is %s; in this family braid knows M, *, - and E.", stack->pattern_key, pattern);
}

static void write_stack(const Stack *stack, const Json *description, Json *config) {
    const char *pattern = json_get_string(description, stack->option);
    if (!pattern) return;
    Json *list = json_object_new_array();
    for (const char *symbol = pattern; *symbol; symbol++) {
        size_t kind = 0;
        while (kind < COUNT(kinds) && kinds[kind].symbol != *symbol) kind++;
        json_object_array_add(list, kind < COUNT(kinds) ? json_object_new_string(kinds[kind].name) : NULL);
    }
    config_put(config, stack->list_key, list);
    config_put(config, stack->pattern_key, json_object_new_string(pattern));
}

static bool read_layers(Arena *arena, const Json *config, Options *options, Error *err) {
    if (json_get(config, "sliding_window")) {
        return user_error(err, "it has a sliding_window, on which this family's implementations disagree.");
    }
    if (!read_stack(arena, &decoder, config, options, err)) return false;
    if (options_switch(options, "add-mlp-bias") && strchr(options_text(options, decoder.option), 'E')) {
        return user_error(err, "mlp_bias is true, which braid cannot honour in a model with experts.");
    }
    return read_stack(arena, &depth, config, options, err);
}

static void write_layers(const Json *description, Json *config) {
    write_stack(&decoder, description, config);
    write_stack(&depth, description, config);
    /* transformers clamps the step at this, which the authors use only for the first weights. */
    config_put(config, "time_step_min", json_new_double(1e-12));
}

static const ConfigCodec layers_codec = {read_layers, write_layers};

static const ConfigRule config[] = {
    {.option = "squared-relu", .value = "true"},
    {.option = "group-query-attention", .value = "true"},
    {.include = mamba_like_config},
    {"mlp_bias", "add-mlp-bias", "false"},
    {.codec = &layers_codec},
    {"max_position_embeddings", "max-position-embeddings", "4096"},

    {"mamba_hidden_act", .value = "silu"},
    {"mamba_num_heads", "mamba-num-heads", "128"},
    {"mamba_head_dim", "mamba-head-dim", "64"},
    {"ssm_state_size", "mamba-state-dim", "128"},

    {"num_attention_heads", "num-attention-heads", "32"},
    {"num_key_value_heads", "num-query-groups", .required = "*"},
    {"head_dim attention_head_dim", "kv-channels", "128"},
    {"attention_bias", "add-qkv-bias", "false"},
    {"attention_bias", "add-attention-output-bias", "false"},
    {"attention_dropout", "attention-dropout", "0"},

    {"mlp_hidden_act", .value = "relu2"},
    {"intermediate_size", "ffn-hidden-size", .required = "-"},

    {.include = deepseek_router_config},
    {"moe_shared_expert_intermediate_size", "moe-shared-expert-intermediate-size", .required = "E"},
    {"moe_latent_size", "moe-latent-size"},
    {0},
};

/* transformers never ties this family's head, so a tied one is saved as a copy. */
static const NameRule outer_names[] = {
    {.include = mamba_body_names},
    {"lm_head.weight", "output_layer.weight", .outside = true},
    {"lm_head.weight", "embedding.word_embeddings.weight", .outside = true, .copy = COPY_USUAL},
    {0},
};

static const NameRule attention_names[] = {
    {"norm.weight", "self_attention.linear_qkv.layer_norm_weight"},
    {"mixer.q_proj.*", "self_attention.linear_qkv.*", "query"},
    {"mixer.k_proj.*", "self_attention.linear_qkv.*", "key"},
    {"mixer.v_proj.*", "self_attention.linear_qkv.*", "value"},
    {"mixer.o_proj.*", "self_attention.linear_proj.*"},
    {0},
};

static const NameRule mlp_names[] = {
    {"norm.weight", "mlp.linear_fc1.layer_norm_weight"},
    {"mixer.up_proj.*", "mlp.linear_fc1.*"},
    {"mixer.down_proj.*", "mlp.linear_fc2.*"},
    {0},
};

static const NameRule separate_experts[] = {
    {"mixer.experts.#.up_proj.weight", "mlp.experts.linear_fc1.weight"},
    {"mixer.experts.#.down_proj.weight", "mlp.experts.linear_fc2.weight"},
    {0},
};

static const NameRule stacked_experts[] = {
    {"mixer.experts.up_proj", "mlp.experts.linear_fc1.weight"},
    {"mixer.experts.down_proj", "mlp.experts.linear_fc2.weight"},
    {0},
};

static const NameRule moe_names[] = {
    {"norm.weight", "pre_mlp_layernorm.weight"},
    {"mixer.gate.weight", "mlp.router.weight"},
    {"mixer.gate.e_score_correction_bias", "mlp.router.expert_bias"},
    {.include = separate_experts, .alternative = stacked_experts},
    {"mixer.shared_experts.up_proj.weight", "mlp.shared_experts.linear_fc1.weight"},
    {"mixer.shared_experts.down_proj.weight", "mlp.shared_experts.linear_fc2.weight"},
    {"mixer.fc1_latent_proj.weight", "mlp.fc1_latent_proj.weight"},
    {"mixer.fc2_latent_proj.weight", "mlp.fc2_latent_proj.weight"},
    {0},
};

static const LayerNames layers[] = {
    {'M', mamba_names}, {'*', attention_names}, {'-', mlp_names}, {'E', moe_names}, {0}};

static const MtpLayout mtp = {
    .count_key = "num_nextn_predict_layers",
    .prefix = "mtp.layers.#.",
    .outside = true,
    .names = plain_mtp_names,
    .final_norm = "final_layernorm.weight",
};

const Family nemotron_h_family = {
    .model_type = "nemotron_h",
    .architecture = "NemotronHForCausalLM",
    .prefix = "backbone.",
    .other_prefix = "model.",
    .symbols_per_block = 1,
    .config = config,
    .names = outer_names,
    .layers = layers,
    .refused_by_peft = "out_proj",
    .mtp = &mtp,
};
