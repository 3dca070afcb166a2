/* Qwen2 and Qwen2.5: Llama with biases on q, k and v. MiMo-7B is the same, with multi-token prediction. */
#include "model/families/windows.h"

static const ConfigRule config[] = {
    {.option = "max-position-embeddings", .value = "32768"},
    {.option = "add-qkv-bias", .value = "true"},
    {.include = transformer_blocks},
    {.include = decoder_config},
    {.include = attention_config},
    {.codec = &rope_codec},
    {.codec = &qwen_windows_codec},
    {0},
};

const Family qwen2_family = {
    .model_type = "qwen2",
    .architecture = "Qwen2ForCausalLM",
    .prefix = "model.",
    .symbols_per_block = 2,
    .config = config,
    .names = llama_outer_names,
    .layers = llama_layer_names,
};

static const NameRule mtp_names[] = {
    {"token_layernorm.weight", "enorm.weight"},
    {"hidden_layernorm.weight", "hnorm.weight"},
    {"input_proj.weight", "eh_proj.weight", .swapped_halves = true},
    {0},
};

static const MtpLayout mtp = {
    .count_key = "num_nextn_predict_layers",
    .block = "*-",
    .prefix = "mtp_layers.#.",
    .names = mtp_names,
    .final_norm = "final_layernorm.weight",
};

const Family mimo_family = {
    .model_type = "mimo",
    .architecture = "MiMoForCausalLM",
    .prefix = "model.",
    .symbols_per_block = 2,
    .config = config,
    .names = llama_outer_names,
    .layers = llama_layer_names,
    .mtp = &mtp,
};
