/* The rules that families with mixtures of experts share. */
#pragma once

#include "model/families/common.h"

/* Qwen's sizes and softmax router. */
extern const ConfigRule qwen_experts_config[];

/* decoder_sparse_step and mlp_only_layers. */
extern const ConfigRule qwen_sparse_blocks[];

/* mlp_layer_types, or else first_k_dense_replace, or else one dense block. */
extern const ConfigRule dense_or_sparse_blocks[];

/* The routed experts' sizes, sigmoid scores, a bias that steers the choice, and groups that are worth their two best
 * experts. The scaling factor's default and the shared experts are left to the family. */
extern const ConfigRule deepseek_router_config[];

/* The norm, mlp.gate.weight, and mlp.experts.* one by one or stacked. */
extern const NameRule routed_expert_names[];

/* To include under a family's names for them: {gate,up,down}_proj.weight, and gate_up_proj with down_proj. */
extern const NameRule shared_experts_names[], stacked_expert_names[];

/* Likewise: experts one by one, whose gate, down and up projections are w1, w2 and w3. */
extern const NameRule w123_expert_names[];

/* routed_expert_names, mlp.shared_experts.* and mlp.gate.e_score_correction_bias. */
extern const NameRule deepseek_moe_names[];
