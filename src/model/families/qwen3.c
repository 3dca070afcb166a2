/* Qwen3: Llama with a norm on each head of q and k. */
#include "model/families/common.h"

static const ConfigRule config[] = {
    {.option = "max-position-embeddings", .value = "32768"},
    {.option = "kv-channels", .value = "128"},
    {.option = "qk-layernorm", .value = "true"},
    {.include = llama_like_config},
    {.include = transformer_blocks},
    {.codec = &rope_codec},
    {"use_sliding_window", .value = "false"},
    {0},
};

const Family qwen3_family = {
    .model_type = "qwen3",
    .architecture = "Qwen3ForCausalLM",
    .prefix = "model.",
    .symbols_per_block = 2,
    .config = config,
    .names = llama_outer_names,
    .layers = llama_layer_names,
};
