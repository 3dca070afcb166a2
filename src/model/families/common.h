/* The rules that most families share. */
#pragma once

#include "model/families/config_rules.h"

/* RMSNorm, SwiGLU, no biases and no dropout, and the sizes outside the mixers, under Llama's keys. */
extern const ConfigRule decoder_config[];

/* The sizes of grouped-query attention. */
extern const ConfigRule attention_config[];

/* Both of those, and attention_bias. */
extern const ConfigRule llama_like_config[];

/* num_hidden_layers blocks of attention and an MLP. */
extern const ConfigRule transformer_blocks[];

/* rope_parameters, or the older rope_theta and rope_scaling: for whole heads, for a part of each, and for MLA. */
extern const ConfigCodec rope_codec, partial_rope_codec, latent_rope_codec;

/* DeepSeek-V4's two sets of them. */
extern const ConfigCodec compressed_rope_codec;

extern const NameRule llama_outer_names[], llama_head_names[], llama_attention_names[], llama_mlp_names[];
extern const LayerNames llama_layer_names[];

/* enorm, hnorm and eh_proj, under those names. */
extern const NameRule plain_mtp_names[];
