/* How the tensors of a file are made of parameters. One map serves loading, saving and writing gradients, so the
 * directions cannot disagree. A map is of whole parameters, whatever the layout: each rank loads only what it holds,
 * and all ranks must call what reads or saves. */
#pragma once

#include "formats/safetensors.h"
#include "graph/params.h"

/* A run of a parameter's elements. A tensor is its pieces, end to end. */
typedef struct Piece {
    Param *param;
    int64_t first, count;
} Piece;

typedef struct MappedTensor {
    StoredTensor stored; /* its name, shape and type in the file; no data */
    LIST(Piece) pieces;
    bool is_copy; /* another tensor has the same parameter: this one is ignored on load, and has no gradient */
    float shift;  /* added on saving, where the file centres a norm's gain otherwise */
    const char *sections, *interleave; /* as map_rows was given them */
    bool swapped_halves;               /* each row has its second half first */
    const StoredTensor *frozen_values; /* optional: saved in place of the pieces' own, which may have been rounded */
} MappedTensor;

typedef LIST(MappedTensor) WeightMap;

/* The rows of `param` that the space-separated `sections` name (NULL: all), as one fp32 tensor. With `interleave` the
 * sections alternate, once for each head of that section. It has no pieces if the parameter has no such rows.
 * The experts of a stacked parameter lie along a new first axis. */
MappedTensor map_rows(Arena *arena, const char *name, Param *param, const char *sections, const char *interleave);

/* The same rows of one expert of a stacked parameter. */
MappedTensor map_expert(Arena *arena, const char *name, Param *param, int expert, const char *sections,
                        const char *interleave);

/* Every parameter but adapters, under its own name and in Megatron's order of rows. An expert's number follows the
 * name. */
WeightMap map_megatron(Arena *arena, const ParamStore *store);

/* The same, or if the store has adapters, those alone. */
WeightMap map_trained(Arena *arena, const ParamStore *store);

/* The names, shapes and types of what the map makes. */
TensorSet map_tensors(Arena *arena, const WeightMap *map);

/* The rest is in weight_transfer.c. */

/* Fills one array of the parameters. Every tensor of the map, copies aside, must be in `set` with its shape.
 * An array that a parameter lacks is passed over, here and in saving. `where` names the files for messages. */
bool map_load(ParamStore *store, const WeightMap *map, ParamArray array, const TensorSet *set, const char *where,
              Error *err);

/* Makes map_load's checks of the weights, and loads nothing. */
bool map_check(const WeightMap *map, const TensorSet *set, const char *where, Error *err);

/* One tensor's values in an array. Weights come with their adapters merged, here and in saving. */
bool map_read(ParamStore *store, const MappedTensor *tensor, ParamArray array, float *values, Error *err);

/* Writes one array of the parameters, and beside it the `carried` tensors, which may be NULL. */
bool map_save(ParamStore *store, const WeightMap *map, ParamArray array, const TensorSet *carried, const char *path,
              Error *err);
