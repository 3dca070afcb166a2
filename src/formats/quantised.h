/* Block-scaled weights: a matrix of 8-bit or 4-bit floats, and beside it a tensor with a factor for each block. */
#pragma once

#include "base/file.h"
#include "formats/stored.h"

typedef struct BlockShape {
    int64_t rows, columns;
} BlockShape;

/* Joins each quantised matrix of `set` with its scales, which leave the set. A matrix of packed 4-bit values gets the
 * type "F4" and the shape of its values. `block` is the stated size of an 8-bit matrix's blocks; if it is zeros, and
 * for 4-bit values, the two shapes tell. */
bool tensor_set_attach_scales(Arena *arena, TensorSet *set, BlockShape block, Error *err);

/* For stored_floats. */
void quantised_floats(const StoredTensor *tensor, int64_t first, int64_t count, float *values);

/* A tensor that has scales, as plain bf16. */
StoredTensor stored_dequantised(Arena *arena, const StoredTensor *tensor);
