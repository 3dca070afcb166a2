/* Qwen3-Next, and Qwen3.5 and 3.6, alone or in their vision-language wrapper: Gated DeltaNet and gated attention, with
 * zero-centred norms. */
#include "model/families/experts.h"

static const ConfigRule mixers_config[] = {
    {.option = "max-position-embeddings", .value = "32768"},
    {.option = "kv-channels", .value = "256"},
    {.option = "rotary-percent", .value = "0.25"},
    {.option = "qk-layernorm", .value = "true"},
    {.option = "attention-output-gate", .value = "true"},
    {.option = "apply-layernorm-1p", .value = "true"},
    {.option = "linear-plain-out-norm", .value = "true"},
    {"full_attention_interval", .value = "4", .blocks = {BLOCKS_EVERY, "*G"}},
    {"layer_types", .blocks = {BLOCKS_NAMED, "G*", .names = "linear_attention full_attention"}},
    {.include = llama_like_config},
    {.codec = &partial_rope_codec},
    {"attn_output_gate", .value = "true"},
    {"mtp_use_dedicated_embeddings", .value = "false"},
    {"linear_num_key_heads", "linear-num-key-heads", .required = "G"},
    {"linear_num_value_heads", "linear-num-value-heads", .required = "G"},
    {"linear_key_head_dim", "linear-key-head-dim", .required = "G"},
    {"linear_value_head_dim", "linear-value-head-dim", .required = "G"},
    {"linear_conv_kernel_dim", "linear-conv-kernel-dim", "4"},
    {0},
};

static const ConfigRule experts_config[] = {
    {.include = qwen_experts_config},
    {.option = "moe-shared-expert-gate", .value = "true"},
    {.option = "moe-router-norm-topk-prob", .value = "true"},
    {"shared_expert_intermediate_size", "moe-shared-expert-intermediate-size", .required = "E"},
    {0},
};

static const ConfigRule dense_config[] = {{.include = transformer_blocks}, {.include = mixers_config}, {0}};

static const ConfigRule moe_config[] = {
    {"num_hidden_layers", .blocks = {BLOCKS_COUNT, "*E"}},
    {.include = mixers_config},
    {.include = experts_config},
    {0},
};

static const ConfigRule next_config[] = {
    {.include = moe_config},
    {.include = qwen_sparse_blocks},
    {"norm_topk_prob", "moe-router-norm-topk-prob"},
    {0},
};

static const NameRule delta_names[] = {
    {"input_layernorm.weight", "self_attention.in_proj.layer_norm_weight"},
    {"linear_attn.conv1d.weight", "self_attention.conv1d.weight"},
    {"linear_attn.dt_bias", "self_attention.dt_bias"},
    {"linear_attn.A_log", "self_attention.A_log"},
    {"linear_attn.norm.weight", "self_attention.out_norm.weight"},
    {"linear_attn.out_proj.weight", "self_attention.out_proj.weight"},
    {0},
};

static const NameRule plain_delta_names[] = {
    {.include = delta_names},
    {"linear_attn.in_proj_qkv.weight", "self_attention.in_proj.weight", "query key value"},
    {"linear_attn.in_proj_z.weight", "self_attention.in_proj.weight", "z"},
    {"linear_attn.in_proj_b.weight", "self_attention.in_proj.weight", "beta"},
    {"linear_attn.in_proj_a.weight", "self_attention.in_proj.weight", "alpha"},
    {0},
};

/* Qwen3-Next groups the rows by key head. */
static const NameRule grouped_delta_names[] = {
    {.include = delta_names},
    {"linear_attn.in_proj_qkvz.weight", "self_attention.in_proj.weight", "query key value z", .interleave = "key"},
    {"linear_attn.in_proj_ba.weight", "self_attention.in_proj.weight", "beta alpha", .interleave = "key"},
    {0},
};

static const NameRule moe_names[] = {
    {.include = routed_expert_names},
    {.include = shared_experts_names, .under = "mlp.shared_expert."},
    {"mlp.shared_expert_gate.weight", "mlp.shared_experts.gate_weight"},
    {0},
};

static const LayerNames layers[] = {
    {'G', plain_delta_names}, {'*', llama_attention_names}, {'-', llama_mlp_names}, {'E', moe_names}, {0}};

static const LayerNames next_layers[] = {
    {'G', grouped_delta_names}, {'*', llama_attention_names}, {'-', llama_mlp_names}, {'E', moe_names}, {0}};

static const NameRule mtp_names[] = {
    {"fc.weight", "eh_proj.weight"},
    {"pre_fc_norm_embedding.weight", "enorm.weight"},
    {"pre_fc_norm_hidden.weight", "hnorm.weight"},
    {0},
};

#define MTP_TENSORS                                                                                                    \
    .prefix = "mtp.", .block_prefix = "mtp.layers.#.", .outside = true, .names = mtp_names, .final_norm = "norm.weight"

static const MtpLayout dense_mtp = {"mtp_num_hidden_layers", "*-", MTP_TENSORS};
static const MtpLayout moe_mtp = {"mtp_num_hidden_layers", "*E", MTP_TENSORS};
static const MtpLayout next_mtp = {"num_nextn_predict_layers", "*E", MTP_TENSORS};

const Family qwen3_5_family = {
    .model_type = "qwen3_5_text",
    .architecture = "Qwen3_5ForCausalLM",
    .wrapper_type = "qwen3_5",
    .prefix = "model.",
    .other_prefix = "model.language_model.",
    .symbols_per_block = 2,
    .config = dense_config,
    .names = llama_outer_names,
    .layers = layers,
    .mtp = &dense_mtp,
};

const Family qwen3_5_moe_family = {
    .model_type = "qwen3_5_moe_text",
    .architecture = "Qwen3_5MoeForCausalLM",
    .wrapper_type = "qwen3_5_moe",
    .prefix = "model.",
    .other_prefix = "model.language_model.",
    .symbols_per_block = 2,
    .config = moe_config,
    .names = llama_outer_names,
    .layers = layers,
    .mtp = &moe_mtp,
};

const Family qwen3_next_family = {
    .model_type = "qwen3_next",
    .architecture = "Qwen3NextForCausalLM",
    .prefix = "model.",
    .symbols_per_block = 2,
    .config = next_config,
    .names = llama_outer_names,
    .layers = next_layers,
    .mtp = &next_mtp,
};
