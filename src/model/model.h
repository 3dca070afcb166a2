/* A model: its configuration and tokenizer, and once placed, its parameters on a device. */
#pragma once

#include "data/records.h"
#include "graph/program.h"
#include "model/placement.h"
#include "model/source.h"
#include "model/stack.h"

typedef struct Pass Pass;
typedef struct Lora Lora;

typedef struct Model {
    Arena *arena;
    ModelSource source;
    const ModelConfig *config;
    Tokenizer *tokenizer; /* NULL: it takes ids only */
    uint64_t seed;
    uint64_t weights_seed; /* of fresh weights: the same, unless an adapter was made for others */
    Lora *lora;            /* NULL unless it has adapters */

    Device *device;
    Mesh *mesh;
    Segments segments;
    ParamStore *params;
    BufferStore *buffers;
    Workspace *workspace;
    Recompute recompute;
    bool layer_statistics, max_logits;
    bool replays_routes; /* passes compiled from now on, but for those with caches, follow their rows' routes */
    LIST(Pass *) passes;
} Model;

/* Reads the model that `name` (NULL: the options) defines, but not its weights. All of it lives as long as `arena`. */
Model *model_open(Arena *arena, const Options *options, const char *name, HubFiles files, Error *err);

/* Opens the device that the options ask for, lays the model out over the world's ranks, and declares the parameters,
 * which take no memory yet. With `measure_only` it is alone, whatever the flags say: see sketch.h. */
bool model_place(Model *model, const Options *options, bool measure_only, Error *err);

/* That which the options ask for, or else the device's usual one. */
DType model_precision(const Options *options, const Device *device);

/* Refuses what model_load_weights would, but reads no values and needs no memory. */
bool model_check_weights(const Model *model, Error *err);

/* Reads the source's weights into allocated parameters, or draws fresh ones if it has none. */
bool model_load_weights(Model *model, Error *err);

/* model_open of --model, model_place, params_allocate and model_load_weights. */
Model *model_load(Arena *arena, const Options *options, ParamNeeds needs, Error *err);

/* The model's tensors as its source names them. */
WeightMap model_source_map(Arena *arena, const Model *model);

/* Gives --seq-length its default and checks it against the model. */
bool model_resolve_seq_length(const Model *model, Options *options, Error *err);

/* What the readers of data must hold their tokens to. */
Vocabulary model_vocabulary(const Model *model);

/* Refuses an id that is outside the vocabulary. */
bool model_check_ids(const Model *model, const int32_t *ids, int64_t count, Error *err);

/* Refuses a sequence longer than the model's learned positions; other kinds of position have no hard limit. */
bool model_check_length(const Model *model, int64_t tokens, Error *err);
