/* The tensors of a Megatron checkpoint while they are put together from what its ranks saved. */
#pragma once

#include "model/megatron/saved.h"
#include "model/names.h"
#include "model/weight_map.h"

typedef struct Draft {
    StoredTensor tensor;
    BlockList blocks;
    int64_t parts; /* above 1: its rows go rank by rank, and each of this many ranks has a share of every section */
} Draft;

typedef LIST(Draft) Drafts;

/* False for buffers and bookkeeping that lie among the weights. */
bool is_weight_name(const char *name);

void drafts_sort(Drafts *drafts);
Draft *drafts_find(const Drafts *drafts, const char *name);
TensorSet drafts_tensors(Arena *arena, const Drafts *drafts);

/* How the checkpoint's model is cut into the tensors that have these names. */
bool drafts_map(const MegatronCheckpoint *checkpoint, const Drafts *drafts, WeightMap *map, Error *err);

/* Puts each section's rows together, and adds the whole tensors to `set`. */
bool drafts_finish(const MegatronCheckpoint *checkpoint, Drafts *drafts, TensorSet *set, Error *err);

/* Each format's weights. The legacy reader also fills the checkpoint's common state and arguments, and leaves every
 * rank's shard as a block at offsets of zero, for legacy_join to place once the model is known. */
bool distributed_weights(const MegatronCheckpoint *checkpoint, Drafts *drafts, Error *err);
bool legacy_read(MegatronCheckpoint *checkpoint, Drafts *drafts, Error *err);
bool legacy_join(const MegatronCheckpoint *checkpoint, Drafts *drafts, Error *err);
