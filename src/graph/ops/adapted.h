/* How operations apply the adapters of the weights that they read (graph/adapters.h). */
#pragma once

#include "graph/node.h"
#include "graph/ops/sequence.h"

/* An adapter in a graph. */
typedef struct Attached {
    Tensor *a, *b;
    int64_t first_row; /* of the weight */
    float scale;
} Attached;

typedef LIST(Attached) AttachedList;

/* The weight's adapters; none if the graph runs without them. An operation that calls this promises to apply them, so
 * it also marks the weight as one that can take an adapter. */
AttachedList weight_adapters(Scope *s, Tensor *weight);

/* One adapter among a node's operands:  y[:, first_row ...] += scale * (x a^T) b^T. Without `a` it is absent. */
typedef struct LowRank {
    int64_t first_row;
    float scale;
    Matrix a, b;
    Matrix d_a, d_b; /* added to; absent if the adapter is frozen or detached */
} LowRank;

/* Binds the weight's adapters to a node's `count` LowRank fields; with `gradients`, those too. */
void reads_adapters(Node *node, LowRank *fields, int count, Tensor *weight, bool gradients);

/* Add the adapter's share to y; and to dx, which is optional, and its own gradients. */
void low_rank_forward(const Sequence *sequence, const LowRank *op, Matrix x, Matrix y);
void low_rank_backward(const Sequence *sequence, const LowRank *op, Matrix x, Matrix dy, Matrix dx);

/* Writes y = x weight^T + bias with the adapters of `weight`, which is frozen like `bias`. Returns y. */
Tensor *adapted_linear(Scope *s, Tensor *x, Tensor *weight, Tensor *bias, Tensor *y);
