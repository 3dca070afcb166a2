/* The directories of torch.distributed.checkpoint. The pickle .metadata lists items by key. A tensor is cut into
 * chunks, and each chunk, like each other item, is a whole torch archive inside one of the .distcp files. */
#pragma once

#include "formats/torch.h"

typedef struct DistChunk {
    int rank; /* of the offsets; -1 for an item that is no tensor */
    int64_t offsets[MAX_STORED_RANK];
    const char *file;
    int64_t start, length;
} DistChunk;

typedef struct DistItem {
    StoredTensor tensor; /* its key, and unless `type` is NULL its shape; no data */
    LIST(DistChunk) chunks;
} DistItem;

typedef struct DistDirectory {
    Arena *arena;
    const char *path;
    LIST(DistItem) items; /* by key */
    Json *file_numbers;   /* a name -> its place in `files` */
    LIST(Bytes) files;    /* those that have been mapped */
} DistDirectory;

/* Reads only .metadata. Everything that comes from the result lives as long as `arena`. */
DistDirectory *torch_dist_open(Arena *arena, const char *path, Error *err);
const DistItem *torch_dist_find(const DistDirectory *directory, const char *key);

/* Finds where a tensor's chunks lie, and reads none of its elements. */
bool torch_dist_blocks(DistDirectory *directory, const DistItem *item, BlockList *blocks, Error *err);

/* Reads an item that is no tensor, or the first chunk of one that is. */
bool torch_dist_value(DistDirectory *directory, const DistItem *item, TorchArchive *archive, Error *err);

typedef struct DistWriter DistWriter;

/* Writes into an existing directory, a chunk at a time. Nothing appears there before torch_dist_commit. */
DistWriter *torch_dist_create(Arena *arena, const char *path, Error *err);

/* `chunk` has the key, the data, and the shape of its box, which lies at `offsets` in a tensor of `shape`. */
void torch_dist_add_chunk(DistWriter *writer, const StoredTensor *chunk, const int64_t *offsets, const int64_t *shape);
void torch_dist_add_value(DistWriter *writer, const char *key, Bytes pickle);
bool torch_dist_commit(DistWriter *writer, Error *err);
