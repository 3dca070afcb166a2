#include "graph/ops/adapted.h"

#include "graph/adapters.h"
#include "graph/adjoint.h"
#include "graph/ops/combine.h"

static Tensor *factor_tensor(Scope *s, const Param *factor, const Tensor *weight) {
    Tensor *x = param_tensor(scope_root(s->graph), factor->name, &factor->spec);
    return weight->detached ? detached(s, x) : x;
}

AttachedList weight_adapters(Scope *s, Tensor *weight) {
    AttachedList list = {0};
    Param *param = weight->base->param;
    if (!param) return list;
    param->adaptable = true;
    for (int64_t i = 0; i < param->adapters.count && !s->graph->without_adapters; i++) {
        const Adapter *adapter = &param->adapters.items[i];
        const Attached attached = {factor_tensor(s, adapter->a, weight), factor_tensor(s, adapter->b, weight),
                                   adapter_first_row(&param->share, adapter), adapter->scale};
        LIST_PUSH(s->graph->arena, list, attached);
    }
    return list;
}

void reads_adapters(Node *node, LowRank *fields, int count, Tensor *weight, bool gradients) {
    const AttachedList adapters = weight_adapters(node->scope, weight);
    REQUIRE(adapters.count <= count);
    for (int64_t i = 0; i < adapters.count; i++) {
        const Attached *adapter = &adapters.items[i];
        fields[i].first_row = adapter->first_row;
        fields[i].scale = adapter->scale;
        reads(node, fields[i].a, adapter->a);
        reads(node, fields[i].b, adapter->b);
        if (!gradients) continue;
        node_give_gradient(node, FIELD(fields[i].d_a), adapter->a);
        node_give_gradient(node, FIELD(fields[i].d_b), adapter->b);
    }
}

/* scale * a op(b), as [a.rows, rank] in scratch that `sequence` then keeps clear of. */
static Matrix narrow_product(Sequence *sequence, const LowRank *op, Matrix a, Matrix b, bool transpose_b) {
    const Matrix narrow = scratch_matrix(&sequence->start, a.rows, op->a.rows, a.dtype);
    multiply(sequence, &(Matmul){a, b, narrow, .transpose_b = transpose_b});
    Launch launch = sequence->start;
    if (op->scale != 1) launch.device->kernels->combine(&launch, &(Combine){.a = narrow, .y = narrow, op->scale});
    return narrow;
}

void low_rank_forward(const Sequence *sequence, const LowRank *op, Matrix x, Matrix y) {
    if (!op->a.data) return;
    Sequence own = *sequence;
    const Matrix narrow = narrow_product(&own, op, x, op->a, true);
    const Matrix rows = matrix_columns(y, op->first_row, op->b.rows);
    multiply(&own, &(Matmul){narrow, op->b, rows, .transpose_b = true, .accumulate = true});
}

/* x a^T is computed again: x is read for d_a in any case. */
void low_rank_backward(const Sequence *sequence, const LowRank *op, Matrix x, Matrix dy, Matrix dx) {
    if (!op->a.data) return;
    Sequence own = *sequence;
    dy = matrix_columns(dy, op->first_row, op->b.rows);
    const Matrix narrow = narrow_product(&own, op, x, op->a, true);
    const Matrix d_narrow = narrow_product(&own, op, dy, op->b, false);
    multiply(&own, &(Matmul){dy, narrow, op->d_b, .transpose_a = true, .accumulate = true});
    multiply(&own, &(Matmul){d_narrow, x, op->d_a, .transpose_a = true, .accumulate = true});
    multiply(&own, &(Matmul){d_narrow, op->a, dx, .accumulate = true});
}

enum { MOST_ADAPTERS = 8 }; /* a weight has at most one for each section */

typedef struct AdaptedLinear {
    Matrix x, weight, y;
    const float *bias;
    LowRank adapters[MOST_ADAPTERS];
    Matrix dy, dx; /* dx is optional */
} AdaptedLinear;

static void forward_run(Launch *launch, const void *operands) {
    const AdaptedLinear *op = operands;
    const Sequence sequence = sequence_start(launch);
    multiply(&sequence, &(Matmul){op->x, op->weight, op->y, .transpose_b = true, .bias = op->bias});
    for (int i = 0; i < MOST_ADAPTERS; i++) low_rank_forward(&sequence, &op->adapters[i], op->x, op->y);
}

static void backward_run(Launch *launch, const void *operands) {
    const AdaptedLinear *op = operands;
    const Sequence sequence = sequence_start(launch);
    multiply(&sequence, &(Matmul){op->dy, op->weight, op->dx});
    for (int i = 0; i < MOST_ADAPTERS; i++) low_rank_backward(&sequence, &op->adapters[i], op->x, op->dy, op->dx);
}

static const Op op_backward = {.name = "adapted_linear_backward", .run = backward_run};

static void adjoint(Scope *s, const Node *forward) {
    Node *node = node_like(s, &op_backward, forward);
    AdaptedLinear *op = node->operands;
    Tensor *x = forward_tensor(node, op->x), *weight = forward_tensor(node, op->weight);
    node->flops = forward->flops;
    reads(node, op->dy, combine(s, gradient_of(s, forward_tensor(node, op->y), false), NULL, x->dtype));
    reads_again(node, op->x);
    reads_again(node, op->weight);
    reads_adapters(node, op->adapters, MOST_ADAPTERS, weight, true);
    if (needs_gradient(x)) gives_gradient(node, op->dx, op->x);
    node_add(node);
}

static const Op op_forward = {.name = "adapted_linear", .run = forward_run, .adjoint = adjoint};

Tensor *adapted_linear(Scope *s, Tensor *x, Tensor *weight, Tensor *bias, Tensor *y) {
    REQUIRE(!needs_gradient(weight) && !needs_gradient(bias));
    Node *node = NODE_NEW(s, &op_forward, AdaptedLinear, 0);
    AdaptedLinear *op = node->operands;
    reads(node, op->x, x);
    reads(node, op->weight, weight);
    reads(node, op->bias, bias);
    reads_adapters(node, op->adapters, MOST_ADAPTERS, weight, false);
    writes(node, op->y, y);
    node->flops.per_token = 2.0 * (double)(weight->rows * weight->cols);
    node_add(node);
    return y;
}
