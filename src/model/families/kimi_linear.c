/* Kimi Linear: KDA with low-rank gates, and latent attention without positions. */
#include "model/families/latent.h"

static const ConfigRule config[] = {
    {.option = "max-position-embeddings", .value = "1048576"},
    {.option = "position-embedding-type", .value = "none"},
    {.option = "rope-type", .value = "none"},
    {.option = "kda-low-rank-gates", .value = "true"},
    {.option = "moe-router-topk-scaling-factor", .value = "2.446"},
    {"num_hidden_layers", .blocks = {BLOCKS_COUNT, "?E"}},
    {"linear_attn_config.full_attn_layers", .blocks = {BLOCKS_LISTED_FROM_ONE, "+"}},
    {"linear_attn_config.kda_layers", .blocks = {BLOCKS_LISTED_FROM_ONE, "K"}},
    {"layer_types", .blocks = {BLOCKS_NAMED, "K+", .names = "linear_attention full_attention"}},
    {.include = dense_or_sparse_blocks},
    {.include = latent_decoder_config},
    {"mla_use_nope", .value = "true"},
    {"model_max_length", "max-position-embeddings"},
    {"rms_norm_eps", "norm-epsilon", "1e-5"},
    {"linear_attn_config.num_heads linear_num_heads", "linear-num-key-heads", .required = "K"},
    {"linear_attn_config.num_heads linear_num_heads", "linear-num-value-heads"},
    {"linear_attn_config.head_dim linear_head_dim", "linear-key-head-dim", .required = "K"},
    {"linear_attn_config.head_dim linear_head_dim", "linear-value-head-dim"},
    {"linear_attn_config.short_conv_kernel_size linear_conv_kernel_dim", "linear-conv-kernel-dim", "4"},
    {.include = deepseek_router_config},
    {"moe_layer_freq", .value = "1"},
    {"num_experts", "num-experts"},
    {"num_experts_per_token", "moe-router-topk"},
    {"num_expert_group", "moe-router-num-groups"},
    {"moe_renormalize", "moe-router-norm-topk-prob"},
    {"num_shared_experts n_shared_experts", "moe-shared-expert-intermediate-size", .required = "E",
     .times = "moe_intermediate_size"},
    {0},
};

static const NameRule kda_names[] = {
    {"input_layernorm.weight", "input_layernorm.weight"},
    {.include = kda_mixer_names, .under = "self_attn."},
    {"self_attn.A_log", "self_attention.A_log", .axes_before = 2, .axes_after = 1},
    {0},
};

/* The second spellings are those that transformers saves. */
static const NameRule mlp_names[] = {
    {"post_attention_layernorm.weight", "mlp.linear_fc1.layer_norm_weight"},
    {"mlp.gate_proj.weight block_sparse_moe.gate_proj.weight", "mlp.linear_fc1.weight", "gate"},
    {"mlp.up_proj.weight block_sparse_moe.up_proj.weight", "mlp.linear_fc1.weight", "up"},
    {"mlp.down_proj.weight block_sparse_moe.down_proj.weight", "mlp.linear_fc2.weight"},
    {0},
};

static const NameRule moe_names[] = {
    {"post_attention_layernorm.weight", "pre_mlp_layernorm.weight"},
    {"block_sparse_moe.gate.weight", "mlp.router.weight"},
    {"block_sparse_moe.gate.e_score_correction_bias", "mlp.router.expert_bias"},
    {.include = w123_expert_names, .under = "block_sparse_moe.experts.", .alternative = stacked_expert_names},
    {.include = shared_experts_names, .under = "block_sparse_moe.shared_experts."},
    {0},
};

static const LayerNames layers[] = {
    {'K', kda_names}, {'+', latent_attention_names}, {'-', mlp_names}, {'E', moe_names}, {0}};

static const Renaming in_memory[] = {
    {".block_sparse_moe.", ".mlp."},
    {".self_attn.f_", ".self_attn.forget_gate.f_"},
    {0},
};

const Family kimi_linear_family = {
    .model_type = "kimi_linear",
    .architecture = "KimiLinearForCausalLM",
    .prefix = "model.",
    .symbols_per_block = 2,
    .config = config,
    .names = llama_outer_names,
    .layers = layers,
    .in_memory = in_memory,
};
