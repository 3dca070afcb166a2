/* Giving every head the same further channels. */
#pragma once

#include "graph/graph.h"

/* own [tokens, heads * a] and shared [tokens, b] -> [tokens, heads * (a + b)] */
Tensor *join_heads(Scope *s, Tensor *own, Tensor *shared, int64_t heads);
