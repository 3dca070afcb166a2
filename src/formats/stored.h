/* Tensors as files hold them, whatever the format. */
#pragma once

#include "base/arena.h"
#include "base/dtype.h"

enum { MAX_STORED_RANK = 8 };

typedef struct BlockScales BlockScales;
typedef struct StoredBlocks StoredBlocks;

typedef struct StoredTensor {
    const char *name;
    const char *type; /* safetensors' word, such as "BF16"; braid carries types that it cannot compute in */
    int rank;
    int64_t shape[MAX_STORED_RANK];
    const void *data; /* not aligned */
    const char *file;
    const BlockScales *scales;  /* of a quantised matrix: see quantised.h */
    const StoredBlocks *blocks; /* in place of `data`, where it lies in pieces: see blocks.h */
} StoredTensor;

/* Sorted by name. */
typedef LIST(StoredTensor) TensorSet;

void tensor_set_sort(TensorSet *set);
const StoredTensor *tensor_set_find(const TensorSet *set, const char *name);

int64_t stored_count(const StoredTensor *tensor);
size_t stored_element_bytes(const char *type); /* 0 for an unknown type */
size_t stored_bytes(const StoredTensor *tensor);
char *stored_shape_text(Arena *arena, const StoredTensor *tensor);

/* Between safetensors' words and braid's types. False for a type that braid does not have. */
bool stored_dtype(const char *type, DType *dtype);
const char *stored_type(DType dtype);

/* The same, but false for integers too; and for a type that is known to be one of braid's. */
bool stored_float_dtype(const char *type, DType *dtype);
DType stored_known_dtype(const char *type);

/* Elements [first, first + count) of a tensor that has scales, or one of braid's own types. */
void stored_floats(const StoredTensor *tensor, int64_t first, int64_t count, float *values);
