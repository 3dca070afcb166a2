/* A model's shape, resolved from options. */
#pragma once

#include "data/routes.h"
#include "graph/initialise.h"
#include "layers/layer.h"
#include "model/names.h"
#include "model/pattern.h"
#include "model/residual.h"

typedef struct Layer {
    const LayerKind *kind;
    const void *config;
    LayerPlace place;
} Layer;

typedef struct ModelConfig {
    const char *pattern;       /* the decoder's symbols alone */
    const char *whole_pattern; /* with the MTP depths in use */
    int layer_count;           /* of the decoder */
    Mtp mtp;
    const Layer *layers; /* the decoder's, then those of each stored MTP block */
    int stored_layer_count, used_layer_count;
    SharedConfig shared;
    int64_t vocabulary;
    RouteShape routes;
    int64_t max_positions; /* 0: no limit is stated */
    bool learned_positions, tied_head;
    ResidualConfig residual;
    float hidden_dropout;
    InitScales init;
    Json *description; /* the options that define it: see layers/settings.h */
} ModelConfig;

/* `tokenizer_size` (0: there is none) serves if the options give no vocabulary. The result lives as long as `arena`. */
ModelConfig *model_config_resolve(Arena *arena, const Options *options, int64_t tokenizer_size, Error *err);

/* The configuration of a loaded model, whose files gave `own`. The user's options may change what the weights do not
 * depend on, such as dropout; one that contradicts the shape is refused. */
ModelConfig *model_config_of_loaded(Arena *arena, const Options *own, const Options *user, Error *err);

/* The embedding's rows, for a model made from these options. */
int64_t padded_vocabulary(const Options *options, int64_t tokenizer_size);

/* The shorter of 4096 and a model's limit, if it has one. */
int64_t default_seq_length(int64_t max_positions);

/* The options that a description stands for, as a loaded model's own. */
Options *options_of_description(Arena *arena, Json *description, Error *err);

/* The first key that has different values in two descriptions, or NULL. `ignored` ends with NULL, or is NULL. */
const char *description_difference(Json *a, Json *b, const char *const *ignored);
