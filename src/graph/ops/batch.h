/* The inputs that every layer may read. Their sizes are capacities; what a batch holds is data. */
#pragma once

#include "graph/node.h"

typedef enum Caching {
    CACHE_NONE,
    CACHE_PREFILL, /* documents start in this batch, and leave their state in their slots */
    CACHE_DECODE,  /* documents go on from their slots */
} Caching;

typedef struct BatchShape {
    int64_t tokens;
    int64_t longest;       /* the most tokens that a document has in one batch */
    int64_t max_positions; /* every position is below this; also the capacity of an attention cache */
    Caching caching;
    int64_t slots;
    bool dropout; /* false: every dropout is left out */
} BatchShape;

typedef struct Batch {
    BatchShape shape;
    Tensor *ids, *positions; /* [1, tokens] */
    Tensor *borders;         /* the block of kernels/borders.h */
    Tensor *clock;           /* a DropoutClock */
} Batch;

Batch *batch_new(Scope *s, const BatchShape *shape);

/* Bind a node's Borders field; and its DropoutSite, which stays off if the rate is 0 or the batch has no dropout. */
void reads_borders(Node *node, Borders *field, const Batch *batch);
void reads_dropout(Node *node, DropoutSite *field, float rate, const Batch *batch);

/* For a sequence operation: its buffer of [slots * rows, cols], or NULL if the batch has no caches. */
Tensor *cache_tensor(Scope *s, const char *name, const Batch *batch, int64_t rows, int64_t cols, DType dtype);
