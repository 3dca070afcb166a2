/* Qwen3 with experts. */
#include "model/families/experts.h"

static const ConfigRule config[] = {
    {.option = "max-position-embeddings", .value = "32768"},
    {.option = "qk-layernorm", .value = "true"},
    {.include = transformer_blocks},
    {.include = qwen_sparse_blocks},
    {.include = llama_like_config},
    {.codec = &rope_codec},
    {"use_sliding_window", .value = "false"},
    {.include = qwen_experts_config},
    {"norm_topk_prob", "moe-router-norm-topk-prob", "false"},
    {0},
};

static const LayerNames layers[] = {
    {'*', llama_attention_names}, {'-', llama_mlp_names}, {'E', routed_expert_names}, {0}};

const Family qwen3_moe_family = {
    .model_type = "qwen3_moe",
    .architecture = "Qwen3MoeForCausalLM",
    .prefix = "model.",
    .symbols_per_block = 2,
    .config = config,
    .names = llama_outer_names,
    .layers = layers,
};
