/* Recomputation. A tensor made in a transient scope is not kept: when the backward pass first asks for it, the nodes
 * that made it are added again, back to tensors that are kept. Copies have no side effects, and give the same bits. */
#pragma once

#include "graph/node.h"

/* What a backward node reads in place of the forward tensor `x`, which may be NULL. */
Tensor *kept(Scope *s, Tensor *x);

/* The backward kernel of a norm or an activation holds all that its output is made of, so it can write that output
 * again for the price of the write. If only weight gradients read it, they wait until then, and it is not kept. A GPU
 * always does so, and a host for transient tensors. */

/* Marks such an output, and returns it. */
Tensor *rederivable(Tensor *y);

/* Binds kept(x) to a node that only updates parameters' gradients, and adds that node, now or later. */
void node_add_reading_kept(Node *node, Field field, Tensor *x);

/* For the adjoint of y's producer: where to write y again, or NULL if there is no need. */
Tensor *rederived(Scope *s, Tensor *y);

/* After the adjoint of `forward`: adds the nodes that waited for its outputs. */
void add_postponed_nodes(Scope *s, const Node *forward);
