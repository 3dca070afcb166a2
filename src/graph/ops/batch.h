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
    int64_t slots; /* of the caches; with `layer_statistics`, the rows, whose last real documents have one each */
    bool training; /* dropout, auxiliary losses and statistics are on */
    bool layer_statistics; /* so are the statistics that only --log-layer-statistics asks for */
    bool max_logits;       /* and each attention head's largest logit */
    bool without_dropout;  /* even in training */
} BatchShape;

/* What a part's borders say beyond where its documents lie. With neither, no document has a past or a slot. */
typedef struct BorderForm {
    bool relayed; /* the first document goes on from the tokens before; slots are RelaySlots, and then the rows' */
    bool tallied; /* only a row's last real document has a slot, and only if it ends in the part */
} BorderForm;

/* Of a part's first document and of its last. One that is both has the second. */
typedef enum RelaySlot { SLOT_ENTERING, SLOT_LEAVING, RELAY_SLOTS } RelaySlot;

typedef struct Batch Batch;

struct Batch {
    BatchShape shape;
    Tensor *ids, *positions; /* [1, tokens] */
    Tensor *borders;         /* the block of kernels/borders.h */
    Tensor *clock;           /* a DropoutClock */
    Tensor *is_real;         /* [1, tokens]: 0 for padding */
    Tensor *auxiliary_scale; /* one float: the loss scale, times this batch's share of the step's real tokens */
    Tensor *replayed;        /* optional: [tokens, the decoder's E layers * k], the experts to take; see Route */
    Tensor **chosen;         /* optional: each of those layers leaves its pinned [tokens, k] of experts here */

    Batch *whole;   /* that this is a run of tokens of; a whole batch is its own */
    int64_t first;  /* in the whole */
    Group *context; /* the ranks that have the whole's equal runs, if this is a context rank's */
    BorderForm form;
    int64_t row_tokens;  /* of a whole: a router's losses by row take so many at a time */
    LIST(Batch *) parts; /* of a whole: all that must be fed with it */
};

Batch *batch_new(Scope *s, const BatchShape *shape);

/* This context rank's run of a batch, whose tail is padded so that the layout's ranks can divide it. A batch with
 * caches is neither cut nor padded. */
Batch *batch_for_rank(Scope *s, const BatchShape *shape);

/* Tokens [first, first + count) of the whole batch, as a batch without routes. Dropout draws the whole's masks. */
const Batch *batch_part(Scope *s, const Batch *batch, int64_t first, int64_t count, BorderForm form);

/* The batch's own columns of an array that has one for each token of the whole. */
Tensor *batch_columns(Scope *s, const Batch *batch, Tensor *of_whole);

/* Bind a node's Borders field; and its DropoutSite, which stays off at a rate of 0 and outside training. */
void reads_borders(Node *node, Borders *field, const Batch *batch);
void reads_dropout(Node *node, DropoutSite *field, float rate, const Batch *batch);

/* For a sequence operation: its buffer of [slots * rows, cols], or NULL if the batch has no caches. */
Tensor *cache_tensor(Scope *s, const char *name, const Batch *batch, int64_t rows, int64_t cols, DType dtype);

/* A buffer of `count` that is zero when a step starts, and that the layer reviews when it ends. Bind it with `updates`.
 * NULL unless the batch is for training. */
Tensor *statistic(Scope *s, const char *name, int64_t count, DType dtype, const Batch *batch);

/* A statistic of floats that start each step at -infinity. */
Tensor *maximum_statistic(Scope *s, const char *name, int64_t count, const Batch *batch);
