/* What the cases of experts share. */
#pragma once

#include "kernels/harness.h"

/* Gives a token's choice of an expert, or NO_EXPERT. */
typedef float (*Chooser)(const Case *row, uint64_t key, int64_t token, int64_t choice);

/* Declares the choices, and sorts them. With `counts_load` that adds to the experts' loads too. */
SortPairs sorted_pairs(Trial *t, int experts, int top_k, Chooser choose, bool counts_load);

/* The fp32 gradient of the experts' matrices. It is added to, unless `overwrite`. */
Matrix weight_gradient(Trial *t, const char *name, Matrix weight, bool overwrite);
