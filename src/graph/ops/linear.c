#include "graph/ops/linear.h"

#include "graph/adjoint.h"
#include "graph/ops/adapted.h"
#include "graph/ops/combine.h"
#include "graph/shards.h"

static void matmul_run(Launch *launch, const void *operands) {
    launch->device->kernels->matmul(launch, operands);
}

static void column_sum_run(Launch *launch, const void *operands) {
    launch->device->kernels->column_sum(launch, operands);
}

static void matmul_set_overwrite(void *operands, bool overwrite) {
    ((Matmul *)operands)->accumulate = !overwrite;
}

static const Op op_input_gradient = {.name = "linear_input_gradient", .run = matmul_run, .kind = OP_PRODUCT};
static const Op op_weight_gradient = {
    .name = "linear_weight_gradient", .run = matmul_run, .set_overwrite = matmul_set_overwrite};
static const Op op_bias_gradient = {.name = "linear_bias_gradient", .run = column_sum_run};

/* d_weight += dy^T x;  d_bias += the sum of dy's rows;  dx = dy weight */
static void linear_adjoint(Scope *s, const Node *forward) {
    const Matmul *f = forward->operands;
    Tensor *x = node_tensor(forward, &f->a), *weight = node_tensor(forward, &f->b);
    Tensor *bias = node_tensor(forward, &f->bias);
    Tensor *dy = combine(s, gradient_of(s, node_tensor(forward, &f->c), false), NULL, x->dtype);
    if (needs_gradient(weight)) {
        Node *node = NODE_NEW(s, &op_weight_gradient, Matmul, .transpose_a = true, .accumulate = true);
        Matmul *m = node->operands;
        reads(node, m->a, dy);
        updates(node, m->c, gradient_share(s, weight));
        node->flops = forward->flops;
        node_add_reading_kept(node, FIELD(m->b), x);
    }
    if (needs_gradient(bias)) {
        Node *node = NODE_NEW(s, &op_bias_gradient, ColumnSum, 0);
        ColumnSum *c = node->operands;
        reads(node, c->x, dy);
        updates(node, c->sums, gradient_share(s, bias));
        node_add(node);
    }
    if (needs_gradient(x)) {
        Node *node = NODE_NEW(s, &op_input_gradient, Matmul, 0);
        Matmul *m = node->operands;
        reads(node, m->a, dy);
        reads(node, m->b, weight);
        writes(node, m->c, gradient_share(s, x));
        node->flops = forward->flops;
        node_add(node);
    }
}

static const Op op_linear = {.name = "linear", .run = matmul_run, .adjoint = linear_adjoint, .kind = OP_PRODUCT};
static const Op op_logits = {.name = "logits", .run = matmul_run, .adjoint = linear_adjoint};

static Tensor *product(Scope *s, const Op *op, Tensor *x, Tensor *weight, Tensor *bias, Tensor *y) {
    REQUIRE(width(x) == width(weight) && x->dtype == weight->dtype);
    if (weight_adapters(s, weight).count > 0) return adapted_linear(s, x, weight, bias, y);
    Node *node = NODE_NEW(s, op, Matmul, .transpose_b = true);
    Matmul *m = node->operands;
    reads(node, m->a, x);
    reads(node, m->b, weight);
    reads(node, m->bias, bias);
    writes(node, m->c, y);
    node->flops.per_token = 2.0 * (double)(weight->rows * weight->cols);
    node_add(node);
    return y;
}

Tensor *linear(Scope *s, Tensor *x, Tensor *weight, Tensor *bias) {
    Tensor *y = new_tensor(s, x->rows, weight->rows, x->dtype);
    if (weight->param) y->sections = weight->param->share.rows;
    return product(s, &op_linear, x, weight, bias, y);
}

Tensor *linear_logits(Scope *s, Tensor *x, Tensor *weight, Tensor *bias) {
    return product(s, &op_logits, x, weight, bias, new_array(s, x->rows, weight->rows, DTYPE_F32));
}

int64_t first_row_held(const Tensor *table) {
    const Param *param = table->base->param;
    return param ? extent_part(param->spec.shape[0], param->cutters->rank, param->cutters->size).first : 0;
}

static void embed_run(Launch *launch, const void *operands) {
    launch->device->kernels->embed(launch, operands);
}

static void embed_backward_run(Launch *launch, const void *operands) {
    launch->device->kernels->embed_backward(launch, operands);
}

static const Op op_embed_backward = {.name = "embed_backward", .run = embed_backward_run};

static void embed_adjoint(Scope *s, const Node *forward) {
    Node *node = node_like(s, &op_embed_backward, forward);
    Embed *e = node->operands;
    REQUIRE(forward_tensor(node, e->table)->param);
    reads_again(node, e->ids);
    reads_again(node, e->table);
    reads_gradient(node, e->dy, e->y);
    gives_gradient(node, e->d_table, e->table);
    node_add(node);
}

static const Op op_embed = {.name = "embed", .run = embed_run, .adjoint = embed_adjoint};

Tensor *embed(Scope *s, Tensor *table, Tensor *ids) {
    Node *node = NODE_NEW(s, &op_embed, Embed, .first_id = first_row_held(table));
    Embed *e = node->operands;
    reads(node, e->ids, ids);
    reads(node, e->table, table);
    Tensor *y = writes(node, e->y, new_tensor(s, width(ids), width(table), table->dtype));
    node_add(node);
    return y;
}
