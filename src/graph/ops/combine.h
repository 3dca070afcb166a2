/* Sums, casts and copies. */
#pragma once

#include "graph/graph.h"

/* a + b, as `dtype`. `b` may be NULL. */
Tensor *combine(Scope *s, Tensor *a, Tensor *b, DType dtype);

/* Writes a + b into `y`, which may be `a`. NULL counts as 0. */
void combine_into(Scope *s, Tensor *y, Tensor *a, Tensor *b);

/* [a | b] */
Tensor *join(Scope *s, Tensor *a, Tensor *b);

/* factor * x. Returns `x` itself if the factor is 1. */
Tensor *scaled(Scope *s, Tensor *x, float factor);
