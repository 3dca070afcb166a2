#include "model/families/experts.h"

const ConfigRule qwen_experts_config[] = {
    {"num_experts num_local_experts", "num-experts", .required = "E"},
    {"num_experts_per_tok", "moe-router-topk", .required = "E"},
    {"moe_intermediate_size", "moe-ffn-hidden-size", .required = "E"},
    {0},
};

const ConfigRule qwen_sparse_blocks[] = {
    {"decoder_sparse_step", .value = "1", .blocks = {BLOCKS_EVERY, "E-", BLOCK_MLP}},
    {"mlp_only_layers", .blocks = {BLOCKS_LISTED, "-", BLOCK_MLP}},
    {0},
};

const ConfigRule dense_or_sparse_blocks[] = {
    {"first_k_dense_replace", .value = "1", .blocks = {BLOCKS_FIRST, "-E", BLOCK_MLP}},
    {"mlp_layer_types", .blocks = {BLOCKS_NAMED, "-E", BLOCK_MLP, "dense sparse"}},
    {0},
};

const ConfigRule deepseek_router_config[] = {
    {.option = "moe-router-score-function", .value = "sigmoid"},
    {.option = "moe-router-enable-expert-bias", .value = "true"},
    {.option = "moe-router-group-score-topk", .value = "2"},
    {"scoring_func score_function moe_router_activation_func", .value = "sigmoid"},
    {"topk_method", .value = "noaux_tc"},
    {"n_routed_experts num_experts num_local_experts", "num-experts", .required = "E"},
    {"num_experts_per_tok num_experts_per_token", "moe-router-topk", .required = "E"},
    {"moe_intermediate_size", "moe-ffn-hidden-size", .required = "E"},
    {"n_group num_expert_group", "moe-router-num-groups"},
    {"topk_group", "moe-router-group-topk"},
    {"norm_topk_prob moe_renormalize", "moe-router-norm-topk-prob", "true"},
    {"routed_scaling_factor", "moe-router-topk-scaling-factor"},
    {0},
};

static const NameRule separate_experts[] = {
    {"#.gate_proj.weight", "mlp.experts.linear_fc1.weight", "gate"},
    {"#.up_proj.weight", "mlp.experts.linear_fc1.weight", "up"},
    {"#.down_proj.weight", "mlp.experts.linear_fc2.weight"},
    {0},
};

const NameRule w123_expert_names[] = {
    {"#.w1.weight", "mlp.experts.linear_fc1.weight", "gate"},
    {"#.w3.weight", "mlp.experts.linear_fc1.weight", "up"},
    {"#.w2.weight", "mlp.experts.linear_fc2.weight"},
    {0},
};

const NameRule stacked_expert_names[] = {
    {"gate_up_proj", "mlp.experts.linear_fc1.weight"},
    {"down_proj", "mlp.experts.linear_fc2.weight"},
    {0},
};

const NameRule routed_expert_names[] = {
    {"post_attention_layernorm.weight", "pre_mlp_layernorm.weight"},
    {"mlp.gate.weight", "mlp.router.weight"},
    {.include = separate_experts, .under = "mlp.experts.", .alternative = stacked_expert_names},
    {0},
};

const NameRule shared_experts_names[] = {
    {"gate_proj.weight", "mlp.shared_experts.linear_fc1.weight", "gate"},
    {"up_proj.weight", "mlp.shared_experts.linear_fc1.weight", "up"},
    {"down_proj.weight", "mlp.shared_experts.linear_fc2.weight"},
    {0},
};

const NameRule deepseek_moe_names[] = {
    {.include = routed_expert_names},
    {"mlp.gate.e_score_correction_bias", "mlp.router.expert_bias"},
    {.include = shared_experts_names, .under = "mlp.shared_experts."},
    {0},
};
