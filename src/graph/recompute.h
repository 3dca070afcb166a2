/* Recomputation. A tensor made in a transient scope is not kept: when the backward pass first asks for it, the nodes
 * that made it are added again, back to tensors that are kept. The copies have no side effects and give the same bits.
 */
#pragma once

#include "graph/graph.h"

/* What a backward node reads in place of the forward tensor `x`, which may be NULL. */
Tensor *kept(Scope *s, Tensor *x);
