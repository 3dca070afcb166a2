/* Low-rank adapters (Hu et al., 2021): some rows of a frozen weight act as W + scale * B A. A and B are parameters like
 * any other. The operations that read a weight apply its adapters (ops/adapted.h), so no layer knows of them. */
#pragma once

#include "graph/params.h"

/* Adds an adapter to the neighbouring `sections` of a weight (NULL: all its rows), and to each expert of a stack. B has
 * the weight's sections, the others empty, and shards as its rows do; A shards as its columns do. B starts as zeros.
 * The first adapter of a store freezes all else. */
Adapter adapter_declare(ParamStore *store, Param *weight, const char *sections, int64_t rank, float scale);

/* The row at which B starts: in the weight or the rank's share of it, as `shape` says, or in each of its experts. */
int64_t adapter_first_row(const ParamSpec *shape, const Adapter *adapter);

/* The elements of all adapters. */
int64_t adapters_count(const ParamStore *store);

/* Adds what the weight's adapters stand for to `values`, which are its elements [first, first + count). */
bool adapters_merge(ParamStore *store, const Param *weight, int64_t first, int64_t count, float *values, Error *err);
