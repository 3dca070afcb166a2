#include "graph/ops/activate.h"

#include "graph/adjoint.h"

static void activate_run(Launch *launch, const void *operands) {
    launch->device->kernels->activate(launch, operands);
}

static void activate_backward_run(Launch *launch, const void *operands) {
    launch->device->kernels->activate_backward(launch, operands);
}

static const Op op_activate_backward = {
    .name = "activate_backward", .run = activate_backward_run, .kind = OP_ACTIVATE_BACKWARD};

/* Reading x again is cheaper than keeping f(x). */
static void activate_adjoint(Scope *s, const Node *forward) {
    Node *node = node_like(s, &op_activate_backward, forward);
    Activate *a = node->operands;
    reads_again(node, a->x);
    reads_again(node, a->up);
    reads_gradient(node, a->dy, a->y);
    gives_gradient(node, a->dx, a->x);
    gives_gradient(node, a->d_up, a->up);
    writes(node, a->y_again, rederived(s, forward_tensor(node, a->y)));
    node_add(node);
}

static const Op op_activate = {
    .name = "activate", .run = activate_run, .adjoint = activate_adjoint, .kind = OP_ACTIVATE};

Tensor *activate(Scope *s, Activation function, Tensor *x, Tensor *up, float clamp) {
    REQUIRE(!up || width(up) % width(x) == 0);
    Node *node = NODE_NEW(s, &op_activate, Activate, .function = function, .clamp = clamp);
    Activate *a = node->operands;
    reads(node, a->x, x);
    reads(node, a->up, up);
    Tensor *y = writes(node, a->y, rederivable(new_like(s, up ? up : x)));
    node_add(node);
    return y;
}

static void dropout_run(Launch *launch, const void *operands) {
    launch->device->kernels->dropout(launch, operands);
}

static const Op op_dropout_backward = {.name = "dropout_backward", .run = dropout_run};

/* The mask is drawn again, not kept. */
static void dropout_adjoint(Scope *s, const Node *forward) {
    Node *node = node_like(s, &op_dropout_backward, forward);
    Dropout *d = node->operands;
    reads_again(node, d->site.clock);
    reads_gradient(node, d->x, d->y);
    gives_gradient(node, d->y, d->x);
    node_add(node);
}

static const Op op_dropout = {.name = "dropout", .run = dropout_run, .adjoint = dropout_adjoint};

Tensor *dropout(Scope *s, Tensor *x, float rate, const Batch *batch) {
    Node *node = NODE_NEW(s, &op_dropout, Dropout, 0);
    Dropout *d = node->operands;
    reads_dropout(node, &d->site, rate, batch);
    if (d->site.rate == 0) return x;
    reads(node, d->x, x);
    Tensor *y = writes(node, d->y, new_like(s, x));
    node_add(node);
    return y;
}
