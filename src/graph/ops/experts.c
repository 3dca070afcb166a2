#include "graph/ops/experts.h"

#include "graph/adjoint.h"
#include "graph/ops/adapted_experts.h"

static void sort_run(Launch *launch, const void *operands) {
    launch->device->kernels->sort_pairs(launch, operands);
}

static const Op op_sort = {.name = "sort_pairs", .run = sort_run};

static SortedPairs sort_pairs(Scope *s, Tensor *chosen, int experts, const Batch *batch) {
    Node *node = NODE_NEW(s, &op_sort, SortPairs, .pairs = chosen->rows * chosen->cols, .experts = experts);
    SortPairs *p = node->operands;
    reads(node, p->chosen, chosen);
    updates(node, p->load, statistic(s, EXPERT_LOAD_STATISTIC, experts, DTYPE_I32, batch));
    SortedPairs sorted = {(int)width(chosen)};
    sorted.starts = writes(node, p->starts, new_array(s, 1, experts + 1, DTYPE_I32));
    sorted.pair_at = writes(node, p->pair_at, new_array(s, 1, p->pairs, DTYPE_I32));
    sorted.place_of = writes(node, p->place_of, new_array(s, 1, p->pairs, DTYPE_I32));
    node_add(node);
    return sorted;
}

void count_expert_load(Scope *s, Tensor *chosen, int experts, const Batch *batch) {
    sort_pairs(s, chosen, experts, batch);
}

static void experts_run(Launch *launch, const void *operands) {
    launch->device->kernels->experts(launch, operands);
}

static void experts_backward_run(Launch *launch, const void *operands) {
    launch->device->kernels->experts_backward(launch, operands);
}

static void experts_set_overwrite(void *operands, bool overwrite) {
    ((Experts *)operands)->overwrite = overwrite;
}

static const Op op_experts_backward = {
    .name = "experts_backward", .run = experts_backward_run, .set_overwrite = experts_set_overwrite};

/* Of all that has a row for each pair, only `hidden` is kept. */
static void experts_adjoint(Scope *s, const Node *forward) {
    Node *node = node_like(s, &op_experts_backward, forward);
    Experts *e = node->operands;
    forward_tensor(node, e->y)->transient = false; /* its readers have all had their turn: see below */
    reads_again(node, e->hidden);
    reads_again(node, e->starts);
    reads_again(node, e->pair_at);
    reads_again(node, e->place_of);
    reads_again(node, e->weights);
    reads_again(node, e->x);
    reads_again(node, e->w1);
    reads_again(node, e->w2);
    reads_again(node, e->b1);
    reads_again(node, e->b2);
    Tensor *dy = reads_gradient(node, e->dy, e->y), *base = forward_tensor(node, e->base);
    if (base) add_gradient(s, base, dy);
    gives_gradient(node, e->dx, e->x);
    gives_gradient(node, e->d_weights, e->weights);
    gives_gradient(node, e->d_w1, e->w1);
    gives_gradient(node, e->d_w2, e->w2);
    gives_gradient(node, e->d_b1, e->b1);
    gives_gradient(node, e->d_b2, e->b2);
    node_add(node);
}

/* If nothing needs y again, recomputing stops after the first product. */
static void experts_simplify_copy(Node *copy) {
    Experts *e = copy->operands;
    if (node_tensor(copy, &e->y)->transient) return;
    node_unbind(copy, &e->y);
    node_unbind(copy, &e->base);
}

static const Op op_experts = {
    .name = "experts", .run = experts_run, .adjoint = experts_adjoint, .simplify_copy = experts_simplify_copy};

Tensor *routed_experts(Scope *s, Tensor *x, Routing routing, const ExpertWeights *weights, Tensor *base,
                       const Batch *batch) {
    const SortedPairs pairs = sort_pairs(s, routing.chosen, weights->w1->param->share.stacked, batch);
    if (experts_have_adapters(s, weights)) return adapted_experts(s, x, &pairs, routing.weights, weights, base);
    Node *node = NODE_NEW(s, &op_experts, Experts, weights->w1->param->share.stacked, (int)width(routing.chosen),
                          weights->function, weights->gated, weights->clamp);
    Experts *e = node->operands;
    reads(node, e->starts, pairs.starts);
    reads(node, e->pair_at, pairs.pair_at);
    reads(node, e->place_of, pairs.place_of);
    reads(node, e->weights, routing.weights);
    reads(node, e->x, x);
    reads(node, e->w1, weights->w1);
    reads(node, e->w2, weights->w2);
    reads(node, e->b1, weights->b1);
    reads(node, e->b2, weights->b2);
    reads(node, e->base, base);
    const int64_t fused = weights->w1->rows / e->experts;
    if (s->graph->differentiable) writes(node, e->hidden, new_tensor(s, x->rows * e->top_k, fused, x->dtype));
    Tensor *y = writes(node, e->y, new_tensor(s, x->rows, x->cols, x->dtype));
    const int64_t each = (weights->w1->param->share_count + weights->w2->param->share_count) / e->experts;
    node->flops.per_token = 2.0 * (double)(e->top_k * each);
    node_add(node);
    return y;
}
