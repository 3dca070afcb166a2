/* Element-wise operations. */
#pragma once

#include "graph/ops/batch.h"

/* f(x), or f(x) * up. See Activate for `clamp` and for a narrow `x`. */
Tensor *activate(Scope *s, Activation function, Tensor *x, Tensor *up, float clamp);

/* Returns `x` itself if the rate is 0 or the batch is not for training. A scope has room for one. */
Tensor *dropout(Scope *s, Tensor *x, float rate, const Batch *batch);
