#include "graph/ops/combine.h"

#include "graph/adjoint.h"

static void combine_run(Launch *launch, const void *operands) {
    launch->device->kernels->combine(launch, operands);
}

static void combine_adjoint(Scope *s, const Node *forward) {
    const Combine *c = forward->operands;
    Tensor *dy = gradient_of(s, node_tensor(forward, &c->y), false);
    Tensor *a = node_tensor(forward, &c->a), *b = node_tensor(forward, &c->b);
    if (a) add_gradient(s, a, dy);
    if (b) add_gradient(s, b, dy);
}

static const Op op_combine = {.name = "combine", .run = combine_run, .adjoint = combine_adjoint};

void combine_into(Scope *s, Tensor *y, Tensor *a, Tensor *b) {
    Node *node = NODE_NEW(s, &op_combine, Combine, .scale = 1);
    Combine *c = node->operands;
    reads(node, c->a, a);
    reads(node, c->b, b);
    writes(node, c->y, y);
    node_add(node);
}

Tensor *combine(Scope *s, Tensor *a, Tensor *b, DType dtype) {
    if (!b && a->dtype == dtype) return a;
    Tensor *y = new_tensor(s, a->rows, a->cols, dtype);
    combine_into(s, y, a, b);
    return y;
}
