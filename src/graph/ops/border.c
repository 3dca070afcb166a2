#include "graph/ops/border.h"

#include "graph/adjoint.h"
#include "graph/ops/combine.h"

typedef struct Entry {
    Combine copy;
    Tensor *gradient;
} Entry;

static void enter_run(Launch *launch, const void *operands) {
    launch->device->kernels->combine(launch, operands);
}

static void enter_adjoint(Scope *s, const Node *forward) {
    const Entry *entry = forward->operands;
    combine_into(s, entry->gradient, gradient_of(s, node_tensor(forward, &entry->copy.y), false), NULL);
}

static const Op op_enter = {.name = "enter_stage", .run = enter_run, .adjoint = enter_adjoint};

Tensor *border_enter(Scope *s, Border *border, int64_t rows, int64_t cols, DType dtype) {
    Tensor *input = border->inputs[FORWARD] = pinned(new_array(s, rows, cols, dtype));
    input->needs_gradient = s->graph->differentiable;
    if (s->graph->differentiable) border->outputs[BACKWARD] = pinned(new_like(s, input));
    Node *node = NODE_NEW(s, &op_enter, Entry, .copy.scale = 1, .gradient = border->outputs[BACKWARD]);
    Entry *entry = node->operands;
    reads(node, entry->copy.a, input);
    Tensor *x = writes(node, entry->copy.y, new_tensor(s, rows, cols, dtype));
    node_add(node);
    return x;
}

void border_leave(Scope *s, Border *border, Tensor *x) {
    Tensor *output = border->outputs[FORWARD] = pinned(new_array(s, x->rows, x->cols, x->dtype));
    combine_into(s, output, x, NULL);
    if (!s->graph->differentiable) return;
    border->inputs[BACKWARD] = pinned(new_like(s, output));
    add_gradient(s, output, border->inputs[BACKWARD]);
}
