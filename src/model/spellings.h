/* Megatron's lines of development have named some tensors differently. braid writes one spelling and reads them all. */
#pragma once

#include "model/weight_map.h"

/* A file's tensors under braid's names. */
TensorSet own_spellings(Arena *arena, const TensorSet *set);

/* Gives the map's tensors the names under which `set` has them. */
void map_respell(Arena *arena, WeightMap *map, const TensorSet *set);
