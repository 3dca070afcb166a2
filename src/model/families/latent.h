/* The rules that families with latent attention, and perhaps KDA, share. */
#pragma once

#include "model/families/experts.h"

/* decoder_config, and MLA's sizes. The rotary settings are not among them. */
extern const ConfigRule latent_decoder_config[];

/* To include under a family's name for the mixer: MLA but for its gate and output, and KDA but for A_log. */
extern const NameRule latent_input_names[], kda_mixer_names[];

/* A whole layer of MLA, as DeepSeek names it. */
extern const NameRule latent_attention_names[];
