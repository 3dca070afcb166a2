/* The Hugging Face model that braid's weights came from. It is kept, inside checkpoints too, so that an export has the
 * source's names, dtypes and files, and the tensors that braid does not train. */
#pragma once

#include "model/families/family.h"

typedef struct Origin {
    const Family *family;
    Json *config;
    const char *directory; /* has its other small files; NULL if it has none */
    TensorSet tensors;     /* empty for a config.json alone. Those that map to parameters may have no data. */
} Origin;

/* The origin's tensors as the parameters make them, each with its stored dtype. */
WeightMap origin_map(Arena *arena, const Origin *origin, const ModelConfig *config, const ParamStore *store);

/* The tensors that `map` does not make. */
TensorSet origin_carried(Arena *arena, const Origin *origin, const WeightMap *map);

/* Refuses a tensor in the decoder's layers that no parameter takes: ignoring it would give another model. */
bool origin_check_unused(Arena *arena, const Origin *origin, const ModelConfig *config, const WeightMap *map,
                         Error *err);

/* Writes config.json, and copies the files that are not weights, such as a tokenizer's. */
bool origin_write_files(const Origin *origin, const char *directory, Error *err);

/* The origin as a directory inside a checkpoint: all of it but the values of the parameters. */
bool origin_save(const Origin *origin, const WeightMap *map, const char *directory, Error *err);
Origin *origin_load(Arena *arena, const char *directory, Error *err);
