/* DeepSeek-V3 and R1, and GLM-4.7-Flash, which has the same layers under other defaults. */
#include "model/families/latent.h"

static const ConfigRule shared_config[] = {
    {"num_hidden_layers", .blocks = {BLOCKS_COUNT, "+E"}},
    {.include = latent_decoder_config},
    {"q_lora_rank", "q-lora-rank", .required = "+", .nullable = true}, /* absent, it would not mean none */
    {.codec = &latent_rope_codec},
    {.include = deepseek_router_config},
    {"moe_layer_freq", .value = "1"},
    {"n_shared_experts", "moe-shared-expert-intermediate-size", .required = "E", .times = "moe_intermediate_size"},
    {0},
};

static const ConfigRule deepseek_config[] = {
    {.option = "max-position-embeddings", .value = "4096"},
    {.option = "moe-router-topk-scaling-factor", .value = "2.5"},
    {.option = "moe-router-num-groups", .value = "8"},
    {.option = "moe-router-group-topk", .value = "4"},
    {.include = shared_config},
    {"first_k_dense_replace", .value = "3", .blocks = {BLOCKS_FIRST, "-E", BLOCK_MLP}},
    {0},
};

static const ConfigRule glm_config[] = {
    {.option = "max-position-embeddings", .value = "202752"},
    {.option = "moe-router-topk-scaling-factor", .value = "1.8"},
    {.include = shared_config},
    {.include = dense_or_sparse_blocks},
    {"rms_norm_eps", "norm-epsilon", "1e-5"},
    {0},
};

static const LayerNames layers[] = {
    {'+', latent_attention_names}, {'-', llama_mlp_names}, {'E', deepseek_moe_names}, {0}};

static const NameRule mtp_names[] = {
    {.include = plain_mtp_names},
    {"embed_tokens.weight", "embedding.word_embeddings.weight", .copy = COPY_USUAL},
    {"shared_head.head.weight", "output_layer.weight", .copy = COPY_USUAL},
    {"shared_head.head.weight", "embedding.word_embeddings.weight", .copy = COPY_USUAL},
    {0},
};

static const MtpLayout mtp = {
    .count_key = "num_nextn_predict_layers",
    .block = "+E",
    .prefix = "layers.#.",
    .after_decoder = true,
    .names = mtp_names,
    .final_norm = "shared_head.norm.weight",
};

const Family deepseek_v3_family = {
    .model_type = "deepseek_v3",
    .architecture = "DeepseekV3ForCausalLM",
    .prefix = "model.",
    .symbols_per_block = 2,
    .config = deepseek_config,
    .names = llama_outer_names,
    .layers = layers,
    .mtp = &mtp,
};

const Family glm4_moe_lite_family = {
    .model_type = "glm4_moe_lite",
    .architecture = "Glm4MoeLiteForCausalLM",
    .prefix = "model.",
    .symbols_per_block = 2,
    .config = glm_config,
    .names = llama_outer_names,
    .layers = layers,
    .mtp = &mtp,
};
