#include "model/families/latent.h"

const ConfigRule latent_decoder_config[] = {
    {.include = decoder_config},
    {.option = "qk-layernorm", .value = "true"},
    {.option = "mla-norm-epsilon", .value = "1e-6"}, /* whatever rms_norm_eps says */
    {"attention_bias", .value = "false"},
    {"num_key_value_heads", "num-attention-heads"}, /* for writing: every head has its own key */
    {"num_attention_heads", "num-attention-heads", .required = "+"},
    {"q_lora_rank", "q-lora-rank", .nullable = true},
    {"kv_lora_rank", "kv-lora-rank", .required = "+"},
    {"qk_nope_head_dim", "qk-head-dim", .required = "+"},
    {"qk_rope_head_dim", "qk-pos-emb-head-dim", .required = "+"},
    {"v_head_dim", "v-head-dim", .required = "+"},
    {0},
};

const NameRule latent_input_names[] = {
    {"q_proj.weight", "self_attention.linear_q_proj.weight"},
    {"q_a_proj.weight", "self_attention.linear_q_down_proj.weight"},
    {"q_a_layernorm.weight", "self_attention.linear_q_up_proj.layer_norm_weight"},
    {"q_b_proj.weight", "self_attention.linear_q_up_proj.weight"},
    {"kv_a_proj_with_mqa.weight", "self_attention.linear_kv_down_proj.weight"},
    {"kv_a_layernorm.weight", "self_attention.linear_kv_up_proj.layer_norm_weight"},
    {"kv_b_proj.weight", "self_attention.linear_kv_up_proj.weight", .interleave = "key"},
    {0},
};

const NameRule latent_attention_names[] = {
    {"input_layernorm.weight", "input_layernorm.weight"},
    {.include = latent_input_names, .under = "self_attn."},
    {"self_attn.o_proj.weight", "self_attention.linear_proj.weight"},
    {0},
};

const NameRule kda_mixer_names[] = {
    {"q_proj.weight", "self_attention.in_proj.weight", "query"},
    {"k_proj.weight", "self_attention.in_proj.weight", "key"},
    {"v_proj.weight", "self_attention.in_proj.weight", "value"},
    {"f_proj.weight", "self_attention.in_proj.weight", "g"},
    {"g_proj.weight", "self_attention.in_proj.weight", "gate"},
    {"q_conv1d.weight", "self_attention.conv1d.weight", "query"},
    {"k_conv1d.weight", "self_attention.conv1d.weight", "key"},
    {"v_conv1d.weight", "self_attention.conv1d.weight", "value"},
    {"f_a_proj.weight", "self_attention.f_a_proj.weight"},
    {"f_b_proj.weight", "self_attention.f_b_proj.weight"},
    {"g_a_proj.weight", "self_attention.g_a_proj.weight"},
    {"g_b_proj.weight", "self_attention.g_b_proj.weight"},
    {"b_proj.weight", "self_attention.beta_proj.weight"},
    {"dt_bias", "self_attention.dt_bias"},
    {"o_norm.weight", "self_attention.out_norm.weight"},
    {"o_proj.weight", "self_attention.out_proj.weight"},
    {0},
};
