#include "graph/ops/collective.h"

#include "comm/exchange.h"
#include "graph/adjoint.h"
#include "graph/ops/combine.h"
#include "graph/shards.h"

Group *tensor_group(const Scope *s) {
    return mesh_group(s->graph->params->mesh, AXIS_TENSOR);
}

int64_t tensor_share(const Scope *s, int64_t count) {
    REQUIRE(count % tensor_group(s)->size == 0);
    return count / tensor_group(s)->size;
}

/* Both matrices are whole tensors with one stride, so the padding of their rows travels along. */
typedef struct Collective {
    Group *group;
    Matrix x, y;
} Collective;

static void gather_run(Launch *launch, const void *operands) {
    const Collective *c = operands;
    if (!launch->measuring) all_gather(c->group, c->y.data, c->x.data, c->x.rows * c->x.stride, c->x.dtype);
}

static void scatter_run(Launch *launch, const void *operands) {
    const Collective *c = operands;
    if (!launch->measuring) reduce_scatter(c->group, c->y.data, c->x.data, c->y.rows * c->y.stride, c->y.dtype);
}

static void sum_run(Launch *launch, const void *operands) {
    const Collective *c = operands;
    if (launch->measuring) return;
    const int64_t count = c->x.rows * c->x.stride;
    launch->device->copy(launch->device, c->y.data, c->x.data, (size_t)count * dtype_size(c->x.dtype));
    all_reduce(c->group, c->y.data, count, c->y.dtype, NULL);
}

static void collective_adjoint(Scope *s, const Node *forward);

static const Op op_gather = {.name = "all_gather", .run = gather_run, .adjoint = collective_adjoint, .exchanges = true};
static const Op op_scatter = {
    .name = "reduce_scatter", .run = scatter_run, .adjoint = collective_adjoint, .exchanges = true};
static const Op op_sum = {.name = "all_reduce", .run = sum_run, .adjoint = collective_adjoint, .exchanges = true};

static Tensor *collective(Scope *s, const Op *op, Group *group, Tensor *x) {
    if (x->cols < x->base->cols) {
        Tensor *copy = new_tensor(s, x->rows, x->cols, x->dtype);
        combine_into(s, copy, x, NULL);
        x = copy;
    }
    const int64_t all_rows = op == &op_gather ? x->rows * group->size : x->rows;
    Tensor *y = new_array(s, op == &op_scatter ? all_rows / group->size : all_rows, x->cols, x->dtype);
    y->stride = x->base->stride;
    Node *node = NODE_NEW(s, op, Collective, group);
    Collective *c = node->operands;
    reads(node, c->x, x);
    writes(node, c->y, y);
    const double bytes = (double)(all_rows * y->stride) * (double)dtype_size(y->dtype);
    node->traffic = (Traffic){group, (op == &op_sum ? 2 : 1) * bytes * (1 - 1.0 / group->size)};
    node_add(node);
    return y;
}

static void collective_adjoint(Scope *s, const Node *forward) {
    const Collective *c = forward->operands;
    const Op *mirror = forward->op == &op_gather ? &op_scatter : &op_gather;
    Tensor *y = node_tensor(forward, &c->y);
    Tensor *dy = combine(s, gradient_of(s, y, false), NULL, y->dtype);
    add_gradient(s, node_tensor(forward, &c->x),
                 collective(s, forward->op == &op_sum ? &op_sum : mirror, c->group, dy));
}

Tensor *gather_over(Scope *s, Group *group, Tensor *x) {
    return group && group->size > 1 ? collective(s, &op_gather, group, x) : x;
}

Tensor *sum_over(Scope *s, Group *group, Tensor *x) {
    return group && group->size > 1 ? collective(s, &op_sum, group, x) : x;
}

/* Gathering again for the backward pass is what lets a rank keep only its own tokens. */
Tensor *gather_tokens(Scope *s, Tensor *x) {
    return s->graph->divides_tokens ? gather_over(scope_transient(s, true), tensor_group(s), x) : x;
}

Tensor *sum_partial(Scope *s, Tensor *x) {
    return s->graph->divides_tokens ? collective(s, &op_scatter, tensor_group(s), x) : sum_everywhere(s, x);
}

Tensor *sum_everywhere(Scope *s, Tensor *x) {
    return sum_over(s, tensor_group(s), x);
}

Tensor *as_partial(Scope *s, Tensor *x) {
    return scaled(s, x, tensor_group(s)->rank == 0 ? 1 : 0);
}

typedef struct Widen {
    int64_t first;
    Matrix x, y;
} Widen;

static void widen_run(Launch *launch, const void *operands) {
    const Widen *w = operands;
    const Kernels *kernels = launch->device->kernels;
    kernels->combine(launch, &(Combine){.y = w->y, .scale = 1});
    kernels->combine(launch, &(Combine){.a = w->x, .y = matrix_columns(w->y, w->first, w->x.cols), .scale = 1});
}

static void widen_adjoint(Scope *s, const Node *forward) {
    const Widen *w = forward->operands;
    Tensor *dy = gradient_of(s, node_tensor(forward, &w->y), false), *x = node_tensor(forward, &w->x);
    add_gradient(s, x, columns(s, dy, w->first, width(x)));
}

static const Op op_widen = {.name = "widen", .run = widen_run, .adjoint = widen_adjoint};

Tensor *among_columns(Scope *s, Tensor *x, int64_t whole) {
    const Group *group = tensor_group(s);
    if (group->size == 1) return x;
    Node *node = NODE_NEW(s, &op_widen, Widen, extent_part(whole, group->rank, group->size).first);
    Widen *w = node->operands;
    reads(node, w->x, x);
    Tensor *y = writes(node, w->y, new_array(s, x->rows, whole, x->dtype));
    node_add(node);
    return y;
}
