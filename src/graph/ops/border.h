/* Where a graph meets those of the pipeline's other stages. The host copies these tensors from and to them. */
#pragma once

#include "graph/program.h"

/* By direction: activations go forward and their gradients backward. All are pinned, and NULL at the model's ends. */
typedef struct Border {
    Tensor *inputs[DIRECTIONS], *outputs[DIRECTIONS];
} Border;

/* What the stage before has left. */
Tensor *border_enter(Scope *s, Border *border, int64_t rows, int64_t cols, DType dtype);
void border_leave(Scope *s, Border *border, Tensor *x);
