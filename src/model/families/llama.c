/* Llama 2 and 3, SmolLM and their like. */
#include "model/families/common.h"

static const ConfigRule config[] = {
    {.option = "max-position-embeddings", .value = "2048"},
    {.include = llama_like_config},
    {.include = transformer_blocks},
    {.codec = &rope_codec},
    {"mlp_bias", "add-mlp-bias", "false"},
    {0},
};

const Family llama_family = {
    .model_type = "llama",
    .architecture = "LlamaForCausalLM",
    .prefix = "model.",
    .symbols_per_block = 2,
    .config = config,
    .names = llama_outer_names,
    .layers = llama_layer_names,
};
