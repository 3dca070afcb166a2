/* safetensors files: an 8-byte length, a JSON header, then the tensors' bytes. */
#pragma once

#include "base/dtype.h"
#include "base/file.h"

enum { MAX_STORED_RANK = 8 };

typedef struct BlockScales BlockScales;
typedef struct StoredBlocks StoredBlocks;

typedef struct StoredTensor {
    const char *name;
    const char *type; /* the format's own word, such as "BF16"; braid carries types that it cannot compute in */
    int rank;
    int64_t shape[MAX_STORED_RANK];
    const void *data; /* not aligned */
    const char *file;
    const BlockScales *scales;  /* of a quantised matrix: see quantised.h */
    const StoredBlocks *blocks; /* in place of `data`, where it lies in pieces: see blocks.h */
} StoredTensor;

/* Sorted by name. */
typedef LIST(StoredTensor) TensorSet;

/* Adds the tensors of one file to `set`, which starts zeroed. They are mapped for as long as `arena` lives. */
bool safetensors_read(Arena *arena, const char *path, TensorSet *set, Error *err);

/* Reads model.safetensors, or the shards that model.safetensors.index.json lists. With neither, `set` stays empty. */
bool safetensors_read_directory(Arena *arena, const char *directory, TensorSet *set, Error *err);

void tensor_set_sort(TensorSet *set);
const StoredTensor *tensor_set_find(const TensorSet *set, const char *name);

int64_t stored_count(const StoredTensor *tensor);
size_t stored_element_bytes(const char *type); /* 0 for an unknown type */
size_t stored_bytes(const StoredTensor *tensor);
char *stored_shape_text(Arena *arena, const StoredTensor *tensor);

/* Between the format's words and braid's types. False for a type that braid does not have. */
bool stored_dtype(const char *type, DType *dtype);
const char *stored_type(DType dtype);

/* Fills `data` with the bytes of tensor `index`. */
typedef bool (*TensorProducer)(void *context, int64_t index, void *data, Error *err);

/* The bytes that a file of these tensors begins with. `offsets` gets where each tensor's bytes belong in that file. */
Bytes safetensors_header(Arena *arena, const TensorSet *set, int64_t *offsets);
