#include "graph/ops/short_conv.h"

#include "graph/adjoint.h"
#include "graph/ops/cut_conv.h"

static void short_conv_run(Launch *launch, const void *operands) {
    launch->device->kernels->short_conv(launch, operands);
}

static void short_conv_backward_run(Launch *launch, const void *operands) {
    launch->device->kernels->short_conv_backward(launch, operands);
}

static const Op op_short_conv_backward = {.name = "short_conv_backward", .run = short_conv_backward_run};

void add_short_conv_backward(Node *node) {
    ShortConv *c = node->operands;
    reads_again(node, c->borders);
    reads_again(node, c->weight);
    reads_again(node, c->bias);
    reads_again(node, c->x);
    reads_gradient(node, c->dy, c->y);
    gives_gradient(node, c->dx, c->x);
    gives_gradient(node, c->d_weight, c->weight);
    gives_gradient(node, c->d_bias, c->bias);
    node_add(node);
}

static void short_conv_adjoint(Scope *s, const Node *forward) {
    add_short_conv_backward(node_like(s, &op_short_conv_backward, forward));
}

static const Op op_short_conv = {.name = "short_conv", .run = short_conv_run, .adjoint = short_conv_adjoint};

Tensor *short_conv(Scope *s, Tensor *x, Tensor *weight, Tensor *bias, const Batch *batch) {
    REQUIRE(weight->rows == width(x));
    const int64_t taps = width(weight);
    Node *node = batch->context && taps > 1 ? cut_conv_node(s, taps, x, batch)
                                            : NODE_NEW(s, &op_short_conv, ShortConv, .width = (int)taps);
    ShortConv *c = node->operands;
    reads_borders(node, &c->borders, batch);
    reads(node, c->weight, weight);
    reads(node, c->bias, bias);
    reads(node, c->x, x);
    if (taps > 1) updates(node, c->history, cache_tensor(s, "conv_history", batch, taps - 1, width(x), DTYPE_F32));
    Tensor *y = writes(node, c->y, new_like(s, x));
    node->flops.per_token = 2.0 * (double)(taps * width(x));
    node_add(node);
    return y;
}
