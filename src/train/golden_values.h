/* The JSON of Megatron's regression tests: for each scalar, its values by step, to five decimals. */
#pragma once

#include "base/json.h"

typedef struct GoldenValues GoldenValues;

/* Keeps what the file has of the steps up to `iteration`, so that a resumed run has them all. */
GoldenValues *golden_open(Arena *arena, const char *path, int64_t iteration, Error *err);

void golden_add(GoldenValues *golden, const char *name, int64_t step, double value);

/* A step that a scalar has no finite value for is "nan". */
bool golden_write(const GoldenValues *golden, Error *err);
