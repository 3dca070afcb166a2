/* Interleaves the rows of several sources as Megatron does: each row goes to the source that is furthest behind its
 * share. The last bit of a weight can decide a tie, so the arithmetic is NumPy's. */
#pragma once

#include "base/arena.h"

typedef struct Blend Blend;

/* Divides the weights by their sum. */
void weights_normalise(double *weights, int64_t count);

/* Plans `rows` rows. The weights add up to 1, and must outlive the result. */
Blend *blend_new(Arena *arena, const double *weights, int64_t sources, int64_t rows);

/* How many of the planned rows a source gives. */
int64_t blend_taken(const Blend *blend, int64_t source);

/* Returns the source of a planned row, and sets which of that source's rows it is. */
int64_t blend_find(Blend *blend, int64_t row, int64_t *source_row);
