/* The Hugging Face model that braid's weights came from. It is kept, inside checkpoints too, so that an export has the
 * source's names, dtypes and files, and the tensors that braid does not train. */
#pragma once

#include "model/families/family.h"

typedef struct Origin {
    FamilyFiles files;     /* the tensors that map to parameters may have no data */
    const char *directory; /* has its other small files; NULL if it has none */
    bool config_changed;   /* so the directory's config.json is not the one to export */
} Origin;

/* Joins quantised tensors with their scales. braid exports them unquantised, so it takes that out of the config. */
bool origin_read_quantisation(Arena *arena, Origin *origin, Error *err);

/* The origin's tensors as the parameters make them, each with its stored dtype; bf16 for one that was quantised. */
WeightMap origin_map(Arena *arena, const Origin *origin, const ModelConfig *config, const ParamStore *store);

/* The tensors that `map` does not make, as they are to be saved. */
TensorSet origin_carried(Arena *arena, const Origin *origin, const WeightMap *map);

/* Refuses a tensor in the layers, or in MTP, that no parameter takes: ignoring it would give another model. */
bool origin_check_unused(Arena *arena, const Origin *origin, const WeightMap *map, Error *err);

/* Writes config.json, and copies the files that are not weights, such as a tokenizer's. */
bool origin_write_files(const Origin *origin, const char *directory, Error *err);

/* The origin as a directory inside a checkpoint: all of it but the values of the parameters. */
bool origin_save(const Origin *origin, const WeightMap *map, const char *directory, Error *err);
Origin *origin_load(Arena *arena, const char *directory, Error *err);
