#include "model/families/mamba.h"

#include <math.h>

static const char limit_key[] = "time_step_limit mamba_dt_limit";

/* JSON has no infinity: Python writes it as a bare word, and transformers as {"__float__": "Infinity"}. */
static bool is_infinite(Json *value) {
    const char *word = json_get_string(value, "__float__");
    if (word) return strcmp(word, "Infinity") == 0;
    return json_object_is_type(value, json_type_double) && json_object_get_double(value) == INFINITY;
}

/* Only this key clamps the step: time_step_min and time_step_max describe the first weights. */
static bool read_step_limit(Arena *arena, const Json *config, Options *options, Error *err) {
    Json *limit = config_find(config, limit_key);
    if (!limit) return true;
    if (json_length(limit) != 2) {
        return user_error(err, "time_step_limit is %s, but must be a list of two numbers.", json_line(limit));
    }
    Json *low = json_object_array_get_idx(limit, 0), *high = json_object_array_get_idx(limit, 1);
    const bool ok = set_from_model(options, "mamba-dt-limit-min", json_line(low), err) &&
                    (is_infinite(high) || set_from_model(options, "mamba-dt-limit-max", json_line(high), err));
    return ok || error_context(err, "time_step_limit");
}

static Json *new_infinity(void) {
    Json *object = json_object_new_object();
    json_set_text(object, "__float__", "Infinity");
    return object;
}

static void write_step_limit(const Json *description, Json *config) {
    const double low = json_object_get_double(json_get(description, "mamba-dt-limit-min"));
    const double high = json_object_get_double(json_get(description, "mamba-dt-limit-max"));
    if (low == 0 && high == 0) return;
    Json *limit = json_object_new_array();
    json_object_array_add(limit, json_object_new_double(low));
    json_object_array_add(limit, high > 0 ? json_object_new_double(high) : new_infinity());
    config_put(config, limit_key, limit);
}

static const ConfigCodec step_limit_codec = {read_step_limit, write_step_limit};

const ConfigRule mamba_like_config[] = {
    {.option = "normalization", .value = "RMSNorm"},
    {.option = "position-embedding-type", .value = "none"},
    {.option = "disable-bias-linear", .value = "true"},
    {.option = "hidden-dropout", .value = "0"},
    {"vocab_size", "padded-vocab-size", .required = ALWAYS},
    {"hidden_size", "hidden-size", .required = ALWAYS},
    {"layer_norm_epsilon", "mamba-norm-epsilon", "1e-5"},
    {"layer_norm_epsilon", "norm-epsilon", "1e-5"},
    {"tie_word_embeddings", "untie-embeddings-and-output-weights", "false", .negated = true},
    {"residual_in_fp32", "fp32-residual-connection"},
    {"initializer_range", "init-method-std"},
    {"n_groups mamba_n_groups", "mamba-num-groups", "8"},
    {"conv_kernel mamba_d_conv", "mamba-conv-kernel-dim", "4"},
    {"use_conv_bias mamba_conv_bias", "disable-mamba-conv-bias", "true", .negated = true},
    {"use_bias", "add-mamba-bias", "false"},
    {.codec = &step_limit_codec},
    {0},
};

const NameRule mamba_body_names[] = {
    {"embeddings.weight embedding.weight", "embedding.word_embeddings.weight"},
    {"norm_f.weight", "decoder.final_norm.weight"},
    {0},
};

const NameRule mamba_names[] = {
    {"norm.weight", "mixer.in_proj.layer_norm_weight"},
    {"mixer.in_proj.*", "mixer.in_proj.*"},
    {"mixer.conv1d.*", "mixer.conv1d.*"},
    {"mixer.dt_bias", "mixer.dt_bias"},
    {"mixer.A_log", "mixer.A_log"},
    {"mixer.D", "mixer.D"},
    {"mixer.norm.weight", "mixer.norm.weight"},
    {"mixer.out_proj.*", "mixer.out_proj.*"},
    {0},
};
