/* A tensor that its files hold as boxes of elements, each perhaps from another rank. stored_floats reads any run of its
 * elements, and touches only those. */
#pragma once

#include "base/file.h"
#include "formats/stored.h"

typedef struct StoredBlock {
    int64_t offsets[MAX_STORED_RANK], sizes[MAX_STORED_RANK]; /* where it lies in the tensor */
    int64_t strides[MAX_STORED_RANK];                         /* in elements, of its data */
    const char *data;
} StoredBlock;

typedef LIST(StoredBlock) BlockList;

/* Makes `blocks` the data of `tensor`, which has its name, type and shape. Refuses them unless they tile it. */
bool stored_attach_blocks(Arena *arena, StoredTensor *tensor, BlockList blocks, Error *err);

/* Indices [first, first + count) of a block along `axis`. It keeps its place in the tensor. */
StoredBlock block_slice(StoredBlock block, const char *type, int axis, int64_t first, int64_t count);

/* For stored_floats. */
void blocks_floats(const StoredTensor *tensor, int64_t first, int64_t count, float *values);
