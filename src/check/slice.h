/* Smaller models with the same kinds of layer and the same head sizes, as changes to a model's description. */
#pragma once

#include "model/config.h"

/* Whether a window, a compressed entry or an indexer's choice spans more than a short document holds. */
bool description_reaches_far(const Json *description);

/* One layer of each distinct kind, one depth of MTP, and short reaches. `*source_layers` gets the model's number for
 * each layer that is kept. */
Json *slice_layers(Arena *arena, const ModelConfig *config, const int **source_layers);

/* Sizes are halved in turn. The first few cuts only drop rows of weights. */
enum { ROW_CUTS = 2, CUTS = 5 };

/* A copy with one kind of size halved, which need not describe a valid model; or NULL if that size is too small. */
Json *slice_cut(Arena *arena, Json *description, int cut);

/* "G-*-, hidden-size 512": the pattern, and the sizes that were cut. */
const char *slice_title(Arena *arena, const char *pattern, const Json *description, const Json *whole);
