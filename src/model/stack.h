/* The model as a graph: embedding, layers and final norm. Training, scoring and decoding all build this. */
#pragma once

#include "graph/ops/border.h"
#include "model/config.h"

/* Which activations the backward pass computes again rather than keeps. */
typedef struct Recompute {
    int run;          /* above 0: of each run of this many layers, only the input is kept */
    int layers;       /* how many leading layers that applies to */
    StringList parts; /* by Megatron's module names */
} Recompute;

bool recompute_resolve(const Options *options, const ModelConfig *config, Recompute *recompute, Error *err);

typedef struct Stack {
    Tensor *hidden; /* [tokens, hidden], after the final norm */
    Tensor *onward; /* what the next depth reads: the same, or the streams before their merge */
    Tensor *head;   /* [vocabulary, hidden] */
    Tensor *words;  /* the embedding, of the same shape */
} Stack;

/* Some of the decoder's layers: all, or those of one pipeline segment. */
typedef struct Segment {
    int first, end;
    bool embeds, finishes; /* if not, the residual enters or leaves by the border */
    Border *border;
} Segment;

/* The result is empty unless the segment finishes. */
Stack stack_build(Scope *s, const ModelConfig *config, const Recompute *recompute, const Batch *batch, Segment segment);

/* One depth of multi-token prediction, from 1. `previous` is the decoder's stack or the depth before, and `ids` are the
 * tokens `depth` places ahead. */
Stack stack_build_depth(Scope *s, const ModelConfig *config, const Recompute *recompute, const Batch *batch, int depth,
                        Stack previous, Tensor *ids);

/* Declares every parameter of the model in `store`. */
void stack_declare(ParamStore *store, const ModelConfig *config);
