/* The backward pass, and the words in which operations write their adjoints. */
#pragma once

#include "graph/node.h"
#include "graph/recompute.h"

/* Ends the forward pass. If the graph is differentiable, adds the adjoint of every node that a gradient reaches. */
void graph_finish(Graph *graph);

/* Adds an existing tensor to the gradient of the activation `x`. This also starts a backward pass. */
void add_gradient(Scope *s, Tensor *x, Tensor *gradient);

/* Where a node should put its share of x's gradient. An activation's share is written: straight into place if it is
 * the first for those columns, so that sections need no joining. A parameter's is added to; NULL if it is frozen. */
Tensor *gradient_share(Scope *s, Tensor *x);

/* The sum of all shares of a whole activation's gradient. If there are none: zeros, or NULL if `optional`. */
Tensor *gradient_of(Scope *s, Tensor *x, bool optional);

/* For a backward node made by node_like, whose operand struct is its forward's. `member` names a forward field. */
#define forward_tensor(node, member) node_forward_tensor(node, &(member))
#define reads_again(node, member) reads(node, member, kept((node)->scope, forward_tensor(node, member)))
#define reads_gradient(node, d_member, member)                                                                         \
    reads(node, d_member, gradient_of((node)->scope, forward_tensor(node, member), false))
#define gives_gradient(node, d_member, member) node_give_gradient(node, FIELD(d_member), forward_tensor(node, member))

Tensor *node_forward_tensor(const Node *node, const void *field);
void node_give_gradient(Node *node, Field field, Tensor *x);
