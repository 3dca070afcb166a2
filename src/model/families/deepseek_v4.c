/* DeepSeek-V4. The released files and those that transformers saves spell a few names differently. */
#include "model/families/experts.h"

/* The older compress_ratios, which may go on past the decoder; or else two H, and then H and C in turn. */
static bool read_ratios(Arena *arena, const Json *config, Options *options, Error *err) {
    char *pattern = arena_strdup(arena, options_text(options, "hybrid-layer-pattern"));
    const size_t blocks = strlen(pattern) / 2;
    Json *ratios = json_get(config, "layer_types") ? NULL : json_get(config, "compress_ratios");
    if (ratios && json_length(ratios) < blocks) {
        return user_error(err, "compress_ratios must list the %zu blocks of num_hidden_layers.", blocks);
    }
    for (size_t i = 0; i < blocks; i++) {
        int64_t ratio = i > 2 && i % 2 == 1 ? 4 : 128;
        Json *stated = ratios ? json_object_array_get_idx(ratios, i) : NULL;
        if ((ratios && !json_as_int(stated, &ratio)) || (ratio != 0 && ratio != 4 && ratio != 128)) {
            return user_error(err,
                              "compress_ratios has %s; braid knows 0, 4 and 128.\n"
                              "State other ratios by layer_types and compress_rates.",
                              json_line(stated));
        }
        pattern[2 * i] = ratio == 4 ? 'C' : 'H';
        if (ratio == 0) pattern[2 * i] = 'W';
    }
    return set_from_model(options, "hybrid-layer-pattern", pattern, err);
}

static const ConfigCodec ratios_codec = {read_ratios}; /* layer_types is written in its place */

static bool is_named(Json *list, int64_t index, const char *name) {
    Json *entry = json_object_array_get_idx(list, (size_t)index);
    return entry && strcmp(json_object_get_string(entry), name) == 0;
}

static bool count_hashed(Json *types, int64_t blocks, int64_t *hashed, Error *err) {
    if ((int64_t)json_length(types) != blocks) {
        return user_error(err, "mlp_layer_types must list the %lld blocks of num_hidden_layers.", (long long)blocks);
    }
    *hashed = 0;
    while (*hashed < blocks && is_named(types, *hashed, "hash_moe")) ++*hashed;
    for (int64_t i = *hashed; i < blocks; i++) {
        if (is_named(types, i, "moe")) continue;
        return user_error(err, "mlp_layer_types has %s for block %lld; braid can honour only hash_moe and then moe.",
                          json_line(json_object_array_get_idx(types, (size_t)i)), (long long)i);
    }
    return true;
}

/* The config counts blocks, and the option layers. */
static bool read_hashing(Arena *arena, const Json *config, Options *options, Error *err) {
    const int64_t blocks = (int64_t)strlen(options_text(options, "hybrid-layer-pattern")) / 2;
    Json *types = json_get(config, "mlp_layer_types"), *count = json_get(config, "num_hash_layers");
    int64_t hashed = 3;
    if (types) {
        if (!count_hashed(types, blocks, &hashed, err)) return false;
    } else if (count && (!json_as_int(count, &hashed) || hashed < 0)) {
        return user_error(err, "num_hash_layers is %s, but must be a whole number from 0.", json_line(count));
    }
    return set_count_from_model(options, "moe-n-hash-layers", 2 * min_i64(hashed, blocks), err);
}

static void write_hashing(const Json *description, Json *config) {
    const int64_t layers = (int64_t)strlen(json_get_string(description, "hybrid-layer-pattern"));
    const int64_t hashed = json_object_get_int64(json_get(description, "moe-n-hash-layers"));
    Json *types = json_object_new_array();
    for (int64_t i = 1; i < layers; i += 2) {
        json_object_array_add(types, json_object_new_string(i < hashed ? "hash_moe" : "moe"));
    }
    config_put(config, "mlp_layer_types", types);
}

static const ConfigCodec hashing_codec = {read_hashing, write_hashing};

static const ConfigRule config_rules[] = {
    {"num_hidden_layers", .blocks = {BLOCKS_COUNT, "?E"}},
    {.codec = &ratios_codec},
    {"layer_types", .blocks = {BLOCKS_NAMED, "WCH", BLOCK_MIXER,
                               "sliding_attention compressed_sparse_attention heavily_compressed_attention"}},
    {.option = "max-position-embeddings", .value = "1048576"},
    {.include = decoder_config},
    {"attention_bias", .value = "false"},
    {"mlp_bias", .value = "false"},

    {.option = "enable-hyper-connections", .value = "true"},
    {"hc_mult", "num-residual-streams", "4"},
    {"hc_sinkhorn_iters", "mhc-sinkhorn-iterations", "20"},
    {"hc_eps", "mhc-epsilon", "1e-6"},

    {"num_attention_heads", "num-attention-heads", "64"},
    {"num_key_value_heads", .value = "1"},
    {"head_dim", "v-head-dim", "512"},
    {"q_lora_rank", "q-lora-rank", "1024"},
    {"o_groups", "o-groups", "8"},
    {"o_lora_rank", "o-lora-rank", "1024"},
    {"sliding_window", "csa-window-size", "128"},
    {"compress_rates.compressed_sparse_attention compress_rate_csa", "csa-compress-ratio", "4"},
    {"compress_rates.heavily_compressed_attention compress_rate_hca", "hca-compress-ratio", "128"},
    {"index_n_heads", "dsa-indexer-n-heads", "64"},
    {"index_head_dim", "dsa-indexer-head-dim", "128"},
    {"index_topk", "dsa-indexer-topk", "512"},
    {.codec = &compressed_rope_codec},

    {.option = "moe-router-enable-expert-bias", .value = "true"},
    {.option = "moe-router-norm-topk-prob", .value = "true"},
    {"norm_topk_prob", .value = "true"},
    {"topk_method", .value = "noaux_tc"},
    {"scoring_func", "moe-router-score-function", "sqrtsoftplus"},
    {"routed_scaling_factor", "moe-router-topk-scaling-factor", "1.5"},
    {"n_routed_experts num_local_experts", "num-experts", "256"},
    {"num_experts_per_tok", "moe-router-topk", "6"},
    {"n_shared_experts", .value = "1"},
    {"moe_intermediate_size", "moe-shared-expert-intermediate-size", "2048"},
    {"moe_intermediate_size", "moe-ffn-hidden-size", "2048"},
    {"swiglu_limit", "activation-func-clamp-value", "10"},
    {.codec = &hashing_codec},
    {0},
};

static const NameRule outer_names[] = {
    {"embed.weight embed_tokens.weight", "embedding.word_embeddings.weight"},
    {"hc_head_fn hc_head.hc_fn", "decoder.hyper_head.mapping_proj.weight"},
    {"hc_head_base hc_head.hc_base", "decoder.hyper_head.base"},
    {"hc_head_scale hc_head.hc_scale", "decoder.hyper_head.scale"},
    {"norm.weight", "decoder.final_norm.weight"},
    {"head.weight lm_head.weight", "output_layer.weight", .outside = true},
    {"head.weight lm_head.weight", "embedding.word_embeddings.weight", .outside = true, .copy = COPY_RARE},
    {0},
};

static const NameRule stream_names[] = {
    {"fn", "hyper_connection.mapping_proj.weight"},
    {"base", "hyper_connection.base"},
    {"scale", "hyper_connection.scale"},
    {0},
};

#define CORE "self_attention.core_attention."

static const NameRule attention_names[] = {
    {.include = stream_names, .under = "hc_attn_"},
    {"attn_norm.weight", "input_layernorm.weight"},
    {"attn.wq_a.weight", "self_attention.linear_q_down_proj.weight"},
    {"attn.q_norm.weight", "self_attention.q_layernorm.weight"},
    {"attn.wq_b.weight", "self_attention.linear_q_up_proj.weight"},
    {"attn.wkv.weight", "self_attention.linear_kv_proj.weight"},
    {"attn.kv_norm.weight attn.norm.weight", "self_attention.kv_layernorm.weight"},
    {"attn.wo_a.weight", "self_attention.linear_o_group_proj.weight"},
    {"attn.wo_b.weight", "self_attention.linear_proj.weight"},
    {"attn.attn_sink", CORE "attn_sink"},
    {"attn.compressor.wkv.weight", CORE "compressor.linear_wkv_wgate.weight", "value"},
    {"attn.compressor.wgate.weight", CORE "compressor.linear_wkv_wgate.weight", "gate"},
    {"attn.compressor.ape", CORE "compressor.ape"},
    {"attn.compressor.norm.weight", CORE "compressor.norm.weight"},
    {"attn.indexer.wq_b.weight", CORE "indexer.linear_wq_b.weight"},
    {"attn.indexer.weights_proj.weight", CORE "indexer.linear_weights_proj.weight"},
    {"attn.indexer.compressor.wkv.weight", CORE "indexer.compressor.linear_wkv_wgate.weight", "value"},
    {"attn.indexer.compressor.wgate.weight", CORE "indexer.compressor.linear_wkv_wgate.weight", "gate"},
    {"attn.indexer.compressor.ape", CORE "indexer.compressor.ape"},
    {"attn.indexer.compressor.norm.weight", CORE "indexer.compressor.norm.weight"},
    {0},
};

static const NameRule moe_names[] = {
    {.include = stream_names, .under = "hc_ffn_"},
    {"ffn_norm.weight", "pre_mlp_layernorm.weight"},
    {"ffn.gate.weight", "mlp.router.weight"},
    {"ffn.gate.bias", "mlp.router.expert_bias"},
    {"ffn.gate.tid2eid", "mlp.router.tid2eid"},
    {.include = w123_expert_names, .under = "ffn.experts.", .alternative = stacked_expert_names},
    {"ffn.shared_experts.w1.weight", "mlp.shared_experts.linear_fc1.weight", "gate"},
    {"ffn.shared_experts.w3.weight", "mlp.shared_experts.linear_fc1.weight", "up"},
    {"ffn.shared_experts.w2.weight", "mlp.shared_experts.linear_fc2.weight"},
    {0},
};

static const LayerNames layers[] = {
    {'W', attention_names}, {'C', attention_names}, {'H', attention_names}, {'E', moe_names}, {0}};

static const NameRule mtp_names[] = {
    {"enorm.weight", "enorm.weight"},
    {"hnorm.weight", "hnorm.weight"},
    {"e_proj.weight", "e_proj.weight"},
    {"h_proj.weight", "h_proj.weight"},
    {"hc_head_fn hc_head.hc_fn", "hyper_head.mapping_proj.weight"},
    {"hc_head_base hc_head.hc_base", "hyper_head.base"},
    {"hc_head_scale hc_head.hc_scale", "hyper_head.scale"},
    {"emb.tok_emb.weight", "embedding.word_embeddings.weight", .copy = COPY_RARE},
    {"head.weight", "output_layer.weight", .copy = COPY_RARE},
    {0},
};

static const MtpLayout mtp = {
    .count_key = "num_nextn_predict_layers",
    .block = "WE",
    .prefix = "mtp.#.",
    .outside = true,
    .names = mtp_names,
    .final_norm = "norm.weight",
};

static const Renaming in_memory[] = {
    {".attn.", ".self_attn."},
    {".ffn.", ".mlp."},
    {".indexer.compressor.", ".compressor.indexer."},
    {".indexer.weights_proj.", ".compressor.indexer.scorer.weights_proj."},
    {".indexer.wq_b.", ".compressor.indexer.q_b_proj."},
    {".wq_a.", ".q_a_proj."},
    {".wq_b.", ".q_b_proj."},
    {".wkv.", ".kv_proj."},
    {".wgate.", ".gate_proj."},
    {".wo_a.", ".o_a_proj."},
    {".wo_b.", ".o_b_proj."},
    {".shared_experts.w1.", ".shared_experts.gate_proj."},
    {".shared_experts.w2.", ".shared_experts.down_proj."},
    {".shared_experts.w3.", ".shared_experts.up_proj."},
    {".hc_attn_fn", ".attn_hc.fn"},
    {".hc_ffn_fn", ".ffn_hc.fn"},
    {"hc_head_fn", "hc_head.hc_fn"},
    {0},
};

const Family deepseek_v4_family = {
    .model_type = "deepseek_v4",
    .architecture = "DeepseekV4ForCausalLM",
    .prefix = "",
    .other_prefix = "model.",
    .symbols_per_block = 2,
    .config = config_rules,
    .names = outer_names,
    .layers = layers,
    .mtp = &mtp,
    .in_memory = in_memory,
};
