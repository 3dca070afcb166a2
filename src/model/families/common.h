/* The rules that most families share. */
#pragma once

#include "model/families/config_rules.h"

enum { MAX_BLOCKS = 2048 };

/* RMSNorm, SwiGLU, grouped-query attention with RoPE, no biases and no dropout, under Llama's keys. */
extern const ConfigRule llama_like_config[];

/* rope_parameters, or the older rope_theta and rope_scaling. The second is for families that turn part of a head. */
extern const ConfigCodec rope_codec, partial_rope_codec;

/* num_hidden_layers blocks of attention and an MLP. */
extern const ConfigCodec transformer_blocks_codec;

extern const NameRule llama_outer_names[], llama_attention_names[], llama_mlp_names[];
extern const LayerNames llama_layer_names[];
