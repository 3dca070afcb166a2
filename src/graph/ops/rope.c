#include "graph/ops/rope.h"

#include "graph/adjoint.h"

static void rope_run(Launch *launch, const void *operands) {
    launch->device->kernels->rope(launch, operands);
}

static void rope_backward_run(Launch *launch, const void *operands) {
    launch->device->kernels->rope_backward(launch, operands);
}

static const Op op_rope_backward = {.name = "rope_backward", .run = rope_backward_run};

static void rope_adjoint(Scope *s, const Node *forward) {
    Node *node = node_like(s, &op_rope_backward, forward);
    Rope *r = node->operands;
    reads_again(node, r->positions);
    reads_again(node, r->turns);
    if (r->normalise) reads_again(node, r->x);
    gain_adjoint(node, &r->gain);
    reads_gradient(node, r->dy, r->y);
    gives_gradient(node, r->dx, r->x);
    node_add(node);
}

static const Op op_rope = {.name = "rope", .run = rope_run, .adjoint = rope_adjoint};

Tensor *rope(Scope *s, Tensor *x, const RopeInputs *inputs, const Batch *batch) {
    const NormWeights *norm = inputs->norm;
    if (norm && norm->bias) { /* the kernel has only RMSNorm folded in */
        x = head_norm(s, x, norm);
        norm = NULL;
    }
    if (!inputs->turns && !norm) return x;
    Node *node = NODE_NEW(s, &op_rope, Rope, .head_dim = (int)inputs->head_dim, .first = (int)inputs->first,
                          .rotary_dim = inputs->turns ? (int)width(inputs->turns) : 0,
                          .interleaved = inputs->interleaved, .normalise = norm != NULL);
    Rope *r = node->operands;
    if (norm) reads_gain(node, &r->gain, norm);
    reads(node, r->positions, batch->positions);
    reads(node, r->turns, inputs->turns);
    reads(node, r->x, x);
    Tensor *y = writes(node, r->y, new_like(s, x));
    node_add(node);
    return y;
}
