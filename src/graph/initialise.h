/* Fresh weights. An element depends on the seed, its parameter's name and its index, and on nothing else. */
#pragma once

#include "graph/params.h"

/* The standard deviations of the three normal initialisers. */
typedef struct InitScales {
    float normal, output, embedding;
} InitScales;

void param_initialise(ParamStore *store, Param *param, uint64_t seed, InitScales scales);
