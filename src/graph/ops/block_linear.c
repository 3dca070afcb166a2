#include "graph/ops/block_linear.h"

#include "graph/adjoint.h"

typedef struct BlockLinear {
    int64_t blocks;
    Matrix x, weight, y;
    Matrix dy, dx, d_weight;
} BlockLinear;

static Matrix column_run(const BlockLinear *op, Matrix m, int64_t block) {
    return matrix_columns(m, block * (m.cols / op->blocks), m.cols / op->blocks);
}

static Matrix row_run(const BlockLinear *op, Matrix m, int64_t block) {
    return matrix_rows(m, block * (m.rows / op->blocks), m.rows / op->blocks);
}

/* The products run one after another, so they take turns in the same scratch. */
static void multiply(Launch *launch, const Matmul *product) {
    Launch own = *launch;
    own.scratch_used = 0;
    if (product->c.data) launch->device->kernels->matmul(&own, product);
    if (own.scratch_used > launch->scratch_used) launch->scratch_used = own.scratch_used;
}

static void forward_run(Launch *launch, const void *operands) {
    const BlockLinear *op = operands;
    for (int64_t i = 0; i < op->blocks; i++) {
        const Matrix x = column_run(op, op->x, i), y = column_run(op, op->y, i);
        multiply(launch, &(Matmul){x, row_run(op, op->weight, i), y, .transpose_b = true});
    }
}

static void backward_run(Launch *launch, const void *operands) {
    const BlockLinear *op = operands;
    for (int64_t i = 0; i < op->blocks; i++) {
        const Matrix x = column_run(op, op->x, i), dy = column_run(op, op->dy, i);
        multiply(launch, &(Matmul){dy, x, row_run(op, op->d_weight, i), .transpose_a = true, .accumulate = true});
        multiply(launch, &(Matmul){dy, row_run(op, op->weight, i), column_run(op, op->dx, i)});
    }
}

static const Op op_backward = {.name = "block_linear_backward", .run = backward_run};

static void adjoint(Scope *s, const Node *forward) {
    Node *node = node_like(s, &op_backward, forward);
    BlockLinear *op = node->operands;
    reads_again(node, op->x);
    reads_again(node, op->weight);
    reads_gradient(node, op->dy, op->y);
    gives_gradient(node, op->dx, op->x);
    gives_gradient(node, op->d_weight, op->weight);
    node_add(node);
}

static const Op op_forward = {.name = "block_linear", .run = forward_run, .adjoint = adjoint};

Tensor *block_linear(Scope *s, Tensor *x, Tensor *weight) {
    const int64_t blocks = width(x) / width(weight);
    REQUIRE(blocks * width(weight) == width(x) && weight->rows % blocks == 0 && x->dtype == weight->dtype);
    Node *node = NODE_NEW(s, &op_forward, BlockLinear, .blocks = blocks);
    BlockLinear *op = node->operands;
    reads(node, op->x, x);
    reads(node, op->weight, weight);
    Tensor *y = writes(node, op->y, new_tensor(s, x->rows, weight->rows, x->dtype));
    node->flops.per_token = 2.0 * (double)(weight->rows * weight->cols);
    node_add(node);
    return y;
}
