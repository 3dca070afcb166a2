/* The operations of hyper-connections. Their formulas are in kernels/operands/streams.h. */
#pragma once

#include "graph/graph.h"

/* `settings` gives the streams, the iterations and eps. */
Tensor *stream_weights(Scope *s, const StreamWeights *settings, Tensor *logits, Tensor *scale, Tensor *base);

/* `count` streams that each start as x, of type `dtype`. */
Tensor *start_streams(Scope *s, Tensor *x, int count, DType dtype);

/* The sum of the streams, weighted by `weights`: [tokens, streams]. */
Tensor *merge_streams(Scope *s, Tensor *streams, Tensor *weights);

/* The streams mixed by `mix`, each with its `spread` of `delta` added. */
Tensor *add_to_streams(Scope *s, Tensor *streams, Tensor *mix, Tensor *delta, Tensor *spread);
