/* A checkpoint that Megatron-LM saved, in any of its three formats and under any parallel layout. */
#pragma once

#include "formats/torch_dist.h"
#include "options/options.h"

/* Where, in the directory of an iteration, Megatron keeps a copy of its tokenizer's files. */
#define MEGATRON_TOKENIZER_FOLDER "tokenizer"

typedef enum MegatronFormat {
    MEGATRON_NONE,
    MEGATRON_TORCH_DIST,
    MEGATRON_DTENSOR, /* fsdp_dtensor, or torch_dcp */
    MEGATRON_LEGACY,
} MegatronFormat;

typedef struct MegatronCheckpoint {
    Arena *arena;
    const char *path;
    MegatronFormat format;
    DistDirectory *items;   /* NULL if it is legacy */
    TorchArchive common;    /* a dict of what all ranks share; under MEGATRON_DTENSOR each value is an item instead */
    const Pickle *args;     /* NULL if it has none */
    const Options *options; /* the model that they describe */
    TensorSet weights;      /* whole tensors, under names that map_megatron_files knows */
} MegatronCheckpoint;

/* Of the directory of one iteration. */
MegatronFormat megatron_format(Arena *arena, const char *path);

/* Reads all but the tensors' values. The result lives as long as `arena`. */
MegatronCheckpoint *megatron_open(Arena *arena, const char *path, Error *err);

/* state[outer][inner], or with a NULL `inner` state[outer]. NULL if it is absent or unreadable. */
const Pickle *megatron_value(const MegatronCheckpoint *checkpoint, const char *outer, const char *inner);

/* Adds to `set` the optimiser's tensors of one kind, such as "exp_avg", under the names of their weights. There are
 * none if the checkpoint does not hold them by parameter. */
bool megatron_optimiser_tensors(const MegatronCheckpoint *checkpoint, const char *kind, TensorSet *set, Error *err);

/* Finds a number by its key, such as "step", anywhere in the optimiser's state. */
bool megatron_optimiser_number(const MegatronCheckpoint *checkpoint, const char *key, double *number);
