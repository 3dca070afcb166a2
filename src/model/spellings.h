/* Megatron's models and lines of development name and cut some tensors differently. braid writes one spelling and reads
 * them all. */
#pragma once

#include "model/weight_map.h"

/* The tensors of `files` that make up the parameters, under the names and shapes that they have there. One that has no
 * place, or repeats another, is left out. What the files lack of a parameter is there in braid's own spelling. */
WeightMap map_megatron_files(Arena *arena, const ParamStore *store, const TensorSet *files);

/* The word embedding, or NULL. */
const StoredTensor *megatron_embedding(const TensorSet *files);
