#include "model/families/common.h"

const ConfigRule transformer_blocks[] = {{"num_hidden_layers", .blocks = {BLOCKS_COUNT, "*-"}}, {0}};

const ConfigRule decoder_config[] = {
    {.option = "normalization", .value = "RMSNorm"},
    {.option = "swiglu", .value = "true"},
    {.option = "disable-bias-linear", .value = "true"},
    {.option = "hidden-dropout", .value = "0"},
    {"hidden_act", .value = "silu"},
    {"vocab_size", "padded-vocab-size", .required = ALWAYS},
    {"hidden_size", "hidden-size", .required = ALWAYS},
    {"intermediate_size", "ffn-hidden-size", .required = "-"},
    {"attention_dropout", "attention-dropout", "0"},
    {"max_position_embeddings", "max-position-embeddings"},
    {"rms_norm_eps", "norm-epsilon", "1e-6"},
    {"initializer_range", "init-method-std", "0.02"},
    {"tie_word_embeddings", "untie-embeddings-and-output-weights", "false", .negated = true},
    {0},
};

const ConfigRule attention_config[] = {
    {.option = "group-query-attention", .value = "true"},
    {"num_attention_heads", "num-attention-heads", .required = "*"},
    {"num_key_value_heads num_attention_heads", "num-query-groups"},
    {"head_dim", "kv-channels"},
    {0},
};

const ConfigRule llama_like_config[] = {
    {.include = decoder_config},
    {.include = attention_config},
    {"attention_bias", "add-qkv-bias", "false"},
    {"attention_bias", "add-attention-output-bias", "false"},
    {0},
};

const NameRule llama_head_names[] = {
    {"lm_head.weight", "output_layer.weight", .outside = true},
    {"lm_head.weight", "embedding.word_embeddings.weight", .outside = true, .copy = COPY_RARE},
    {0},
};

const NameRule llama_outer_names[] = {
    {"embed_tokens.weight", "embedding.word_embeddings.weight"},
    {"norm.weight", "decoder.final_norm.weight"},
    {.include = llama_head_names},
    {0},
};

/* A gated q_proj holds, for each head, its query and then its gate. */
const NameRule llama_attention_names[] = {
    {"input_layernorm.weight", "self_attention.linear_qkv.layer_norm_weight"},
    {"self_attn.q_proj.*", "self_attention.linear_qkv.*", "query gate", .interleave = "query"},
    {"self_attn.k_proj.*", "self_attention.linear_qkv.*", "key"},
    {"self_attn.v_proj.*", "self_attention.linear_qkv.*", "value"},
    {"self_attn.q_norm.weight", "self_attention.q_layernorm.weight"},
    {"self_attn.k_norm.weight", "self_attention.k_layernorm.weight"},
    {"self_attn.o_proj.*", "self_attention.linear_proj.*"},
    {0},
};

const NameRule llama_mlp_names[] = {
    {"post_attention_layernorm.weight", "mlp.linear_fc1.layer_norm_weight"},
    {"mlp.gate_proj.*", "mlp.linear_fc1.*", "gate"},
    {"mlp.up_proj.*", "mlp.linear_fc1.*", "up"},
    {"mlp.down_proj.*", "mlp.linear_fc2.*"},
    {0},
};

const LayerNames llama_layer_names[] = {{'*', llama_attention_names}, {'-', llama_mlp_names}, {0}};

const NameRule plain_mtp_names[] = {
    {"enorm.weight", "enorm.weight"},
    {"hnorm.weight", "hnorm.weight"},
    {"eh_proj.weight", "eh_proj.weight"},
    {0},
};
