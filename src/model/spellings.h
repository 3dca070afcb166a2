/* Megatron's lines of development have named some tensors differently. braid writes one spelling and reads them all. */
#pragma once

#include "model/weight_map.h"

/* braid's name for a tensor that a file calls `name`. */
const char *own_spelling(Arena *arena, const char *name);

/* Gives the map's tensors the names under which `set` has them. */
void map_respell(Arena *arena, WeightMap *map, const TensorSet *set);
