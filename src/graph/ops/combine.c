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

static void join_run(Launch *launch, const void *operands) {
    const Combine *c = operands;
    const Matrix left = matrix_columns(c->y, 0, c->a.cols), right = matrix_columns(c->y, c->a.cols, c->b.cols);
    launch->device->kernels->combine(launch, &(Combine){.a = c->a, .y = left, .scale = 1});
    launch->device->kernels->combine(launch, &(Combine){.a = c->b, .y = right, .scale = 1});
}

static void join_adjoint(Scope *s, const Node *forward) {
    const Combine *c = forward->operands;
    Tensor *dy = gradient_of(s, node_tensor(forward, &c->y), false);
    add_gradient(s, node_tensor(forward, &c->a), columns(s, dy, 0, c->a.cols));
    add_gradient(s, node_tensor(forward, &c->b), columns(s, dy, c->a.cols, c->b.cols));
}

static const Op op_join = {.name = "join", .run = join_run, .adjoint = join_adjoint};

Tensor *join(Scope *s, Tensor *a, Tensor *b) {
    Node *node = NODE_NEW(s, &op_join, Combine, .scale = 1);
    Combine *c = node->operands;
    reads(node, c->a, a);
    reads(node, c->b, b);
    Tensor *y = writes(node, c->y, new_tensor(s, a->rows, width(a) + width(b), a->dtype));
    node_add(node);
    return y;
}

static const Op op_scale_backward = {.name = "scale_backward", .run = combine_run};

static void scale_adjoint(Scope *s, const Node *forward) {
    Node *node = node_like(s, &op_scale_backward, forward);
    Combine *c = node->operands;
    reads_gradient(node, c->a, c->y);
    gives_gradient(node, c->y, c->a);
    node_add(node);
}

static const Op op_scale = {.name = "scale", .run = combine_run, .adjoint = scale_adjoint};

Tensor *scaled(Scope *s, Tensor *x, float factor) {
    if (factor == 1) return x;
    Node *node = NODE_NEW(s, &op_scale, Combine, .scale = factor);
    Combine *c = node->operands;
    reads(node, c->a, x);
    Tensor *y = writes(node, c->y, new_like(s, x));
    node_add(node);
    return y;
}
