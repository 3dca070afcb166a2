#include "graph/ops/block_linear.h"

#include "graph/adjoint.h"
#include "graph/ops/adapted.h"

typedef struct BlockLinear {
    int64_t blocks;
    Matrix x, weight, y;
    Matrix dy, dx, d_weight;
    LowRank adapter; /* the blocks share its A */
} BlockLinear;

static Matrix column_run(const BlockLinear *op, Matrix m, int64_t block) {
    return matrix_columns(m, block * (m.cols / op->blocks), m.cols / op->blocks);
}

static Matrix row_run(const BlockLinear *op, Matrix m, int64_t block) {
    return matrix_rows(m, block * (m.rows / op->blocks), m.rows / op->blocks);
}

static LowRank adapter_run(const BlockLinear *op, int64_t block) {
    LowRank run = op->adapter;
    run.b = row_run(op, run.b, block);
    run.d_b = row_run(op, run.d_b, block);
    return run;
}

static void forward_run(Launch *launch, const void *operands) {
    const BlockLinear *op = operands;
    const Sequence sequence = sequence_start(launch);
    for (int64_t i = 0; i < op->blocks; i++) {
        const Matrix x = column_run(op, op->x, i), y = column_run(op, op->y, i);
        const LowRank adapter = adapter_run(op, i);
        multiply(&sequence, &(Matmul){x, row_run(op, op->weight, i), y, .transpose_b = true});
        low_rank_forward(&sequence, &adapter, x, y);
    }
}

static void backward_run(Launch *launch, const void *operands) {
    const BlockLinear *op = operands;
    const Sequence sequence = sequence_start(launch);
    for (int64_t i = 0; i < op->blocks; i++) {
        const Matrix x = column_run(op, op->x, i), dy = column_run(op, op->dy, i), dx = column_run(op, op->dx, i);
        const LowRank adapter = adapter_run(op, i);
        multiply(&sequence, &(Matmul){dy, x, row_run(op, op->d_weight, i), .transpose_a = true, .accumulate = true});
        multiply(&sequence, &(Matmul){dy, row_run(op, op->weight, i), dx});
        low_rank_backward(&sequence, &adapter, x, dy, dx);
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
    reads_adapters(node, &op->adapter, 1, forward_tensor(node, op->weight), true);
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
    reads_adapters(node, &op->adapter, 1, weight, false);
    Tensor *y = writes(node, op->y, new_tensor(s, x->rows, weight->rows, x->dtype));
    node->flops.per_token = 2.0 * (double)(weight->rows * weight->cols);
    node_add(node);
    return y;
}
