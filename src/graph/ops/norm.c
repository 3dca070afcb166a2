#include "graph/ops/norm.h"

#include "graph/adjoint.h"
#include "graph/ops/combine.h"

void reads_gain(Node *node, Gain *field, const NormWeights *weights) {
    *field = (Gain){.zero_centred = weights->zero_centred, .eps = weights->eps};
    reads(node, field->weight, weights->weight);
}

void gain_adjoint(Node *node, Gain *field) {
    reads_again(node, field->weight);
    gives_gradient(node, field->d_weight, field->weight);
}

/* With several heads the matrices have no padding, so that the kernel can take each head for a row. */
typedef struct NormOperands {
    Norm norm;
    int64_t heads;
} NormOperands;

static Norm with_heads_as_rows(const NormOperands *operands) {
    Norm n = operands->norm;
    Matrix *const matrices[] = {&n.x, &n.y, &n.dy, &n.dx};
    for (size_t i = 0; i < COUNT(matrices) && operands->heads > 1; i++) {
        Matrix *m = matrices[i];
        REQUIRE(m->stride == m->cols);
        *m = matrix_dense(m->data, m->rows * operands->heads, m->cols / operands->heads, m->dtype);
    }
    return n;
}

static void norm_run(Launch *launch, const void *operands) {
    const Norm n = with_heads_as_rows(operands);
    launch->device->kernels->norm(launch, &n);
}

static void norm_backward_run(Launch *launch, const void *operands) {
    const Norm n = with_heads_as_rows(operands);
    launch->device->kernels->norm_backward(launch, &n);
}

static const Op op_norm_backward = {.name = "norm_backward", .run = norm_backward_run};

/* The sum's whole gradient is that of both its terms, so they share one tensor. */
static void norm_adjoint(Scope *s, const Node *forward) {
    Node *node = node_like(s, &op_norm_backward, forward);
    Norm *n = node->operands;
    Tensor *x = forward_tensor(node, n->x), *delta = forward_tensor(node, n->delta);
    Tensor *sum = forward_tensor(node, n->sum);
    gain_adjoint(node, &n->gain);
    reads_again(node, n->bias);
    gives_gradient(node, n->d_bias, n->bias);
    reads(node, n->x, kept(s, sum ? sum : x));
    reads_gradient(node, n->dy, n->y);
    reads(node, n->d_sum, gradient_of(s, sum, true));
    Tensor *dx = writes(node, n->dx, sum ? new_like(s, sum) : gradient_share(s, x));
    writes(node, n->y_again, rederived(s, forward_tensor(node, n->y)));
    node_add(node);
    if (!sum) return;
    add_gradient(s, x, dx);
    add_gradient(s, delta, dx);
}

/* If the sum is kept, recomputing starts from it, and not from the layer before. */
static void norm_simplify_copy(Node *copy) {
    Norm *n = copy->operands;
    Tensor *sum = node_tensor(copy, &n->sum);
    if (!sum || sum->transient) return;
    node_unbind(copy, &n->x);
    node_unbind(copy, &n->delta);
    node_unbind(copy, &n->sum);
    reads(copy, n->x, sum);
}

static const Op op_norm = {
    .name = "norm", .run = norm_run, .adjoint = norm_adjoint, .simplify_copy = norm_simplify_copy};

static Node *norm_node(Scope *s, Tensor *x, const NormWeights *weights) {
    Node *node = NODE_NEW(s, &op_norm, NormOperands, .norm.subtract_mean = weights->bias != NULL,
                          .heads = width(x) / width(weights->weight));
    Norm *n = node->operands;
    reads_gain(node, &n->gain, weights);
    reads(node, n->bias, weights->bias);
    reads(node, n->x, x);
    return node;
}

Tensor *head_norm(Scope *s, Tensor *x, const NormWeights *weights) {
    Tensor *unpadded = new_array(s, x->rows, x->cols, x->dtype);
    combine_into(s, unpadded, x, NULL);
    Node *node = norm_node(s, unpadded, weights);
    Norm *n = node->operands;
    Tensor *y = writes(node, n->y, new_like(s, unpadded));
    node_add(node);
    return y;
}

Tensor *add_norm(Scope *s, Tensor **stream, Tensor *delta, const NormWeights *weights) {
    Tensor *x = *stream;
    Node *node = norm_node(s, x, weights);
    Norm *n = node->operands;
    reads(node, n->delta, delta);
    if (delta) *stream = writes(node, n->sum, new_like(s, x));
    Tensor *y = writes(node, n->y, rederivable(new_tensor(s, x->rows, x->cols, s->graph->params->activations)));
    node_add(node);
    return y;
}

static void gated_norm_run(Launch *launch, const void *operands) {
    launch->device->kernels->gated_norm(launch, operands);
}

static void gated_norm_backward_run(Launch *launch, const void *operands) {
    launch->device->kernels->gated_norm_backward(launch, operands);
}

static const Op op_gated_norm_backward = {.name = "gated_norm_backward", .run = gated_norm_backward_run};

static void gated_norm_adjoint(Scope *s, const Node *forward) {
    Node *node = node_like(s, &op_gated_norm_backward, forward);
    GatedNorm *n = node->operands;
    gain_adjoint(node, &n->gain);
    reads_again(node, n->x);
    reads_again(node, n->z);
    reads_gradient(node, n->dy, n->y);
    gives_gradient(node, n->dx, n->x);
    gives_gradient(node, n->dz, n->z);
    writes(node, n->y_again, rederived(s, forward_tensor(node, n->y)));
    node_add(node);
}

static const Op op_gated_norm = {.name = "gated_norm", .run = gated_norm_run, .adjoint = gated_norm_adjoint};

Tensor *gated_norm(Scope *s, Tensor *x, Tensor *z, const NormWeights *weights, int64_t group, Activation gate,
                   bool gate_first) {
    REQUIRE(!weights->bias && width(x) == width(z) && width(x) % group == 0);
    Node *node = NODE_NEW(s, &op_gated_norm, GatedNorm, .group = group, .gain_count = width(weights->weight),
                          .gate = gate, .gate_first = gate_first);
    GatedNorm *n = node->operands;
    reads_gain(node, &n->gain, weights);
    reads(node, n->x, x);
    reads(node, n->z, z);
    Tensor *y = writes(node, n->y, rederivable(new_like(s, x)));
    node_add(node);
    return y;
}
