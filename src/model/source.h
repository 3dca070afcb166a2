/* What --model names: a Hugging Face directory or hub name, a config.json, a checkpoint, or one safetensors file. */
#pragma once

#include "formats/hub.h"
#include "model/megatron/saved.h"
#include "model/origin.h"

/* Of a config.json whose model_type is "braid", and of the checkpoints that hold one. */
enum { BRAID_FORMAT_VERSION = 1 };

typedef struct ModelSource {
    const char *path;                   /* for messages; NULL if the model is made from flags */
    const char *directory;              /* where a tokenizer may lie */
    const Options *options;             /* the model's own; NULL if flags define it */
    TensorSet weights;                  /* empty: fresh weights */
    bool origin_names;                  /* the weights have the origin's names, not Megatron's */
    const Origin *origin;               /* optional */
    const MegatronCheckpoint *megatron; /* if that is what it is */
    TensorSet adapter;                  /* of the adapter directory that named this model; else empty */
} ModelSource;

bool model_source_open(Arena *arena, const char *name, HubFiles files, ModelSource *source, Error *err);

/* Differs between any two sets of weights that training or conversion is likely to give. 0 for fresh weights. */
uint64_t model_source_fingerprint(const ModelSource *source);

/* The file in a run's directory that names its newest checkpoint, and the path of a checkpoint. */
#define LATEST_CHECKPOINT_FILE "latest_checkpointed_iteration.txt"
#define RELEASE_FOLDER "release" /* which that file may name instead: weights that no run goes on from */
const char *checkpoint_path(Arena *arena, const char *run_directory, int64_t iteration);

/* Sets `*path` to the newest checkpoint of a run's directory, or to NULL if it has none. */
bool latest_checkpoint(Arena *arena, const char *run_directory, const char **path, Error *err);
