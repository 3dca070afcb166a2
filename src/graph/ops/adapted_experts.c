#include "graph/ops/adapted_experts.h"

#include "graph/adjoint.h"
#include "graph/ops/activate.h"
#include "graph/ops/adapted.h"
#include "graph/ops/combine.h"

static void grouped_run(Launch *launch, const void *operands) {
    launch->device->kernels->grouped_linear(launch, operands);
}

static void grouped_backward_run(Launch *launch, const void *operands) {
    launch->device->kernels->grouped_linear_backward(launch, operands);
}

static const Op op_grouped_backward = {.name = "grouped_linear_backward", .run = grouped_backward_run};

static void grouped_adjoint(Scope *s, const Node *forward) {
    Node *node = node_like(s, &op_grouped_backward, forward);
    GroupedLinear *op = node->operands;
    const bool trained = needs_gradient(forward_tensor(node, op->weight));
    if (!trained) node->flops = forward->flops;
    reads_again(node, op->starts);
    reads_again(node, op->weight);
    if (trained) reads_again(node, op->x);
    reads_gradient(node, op->dy, op->y);
    gives_gradient(node, op->d_weight, op->weight);
    if (needs_gradient(forward_tensor(node, op->x))) gives_gradient(node, op->dx, op->x);
    node_add(node);
}

static const Op op_grouped = {.name = "grouped_linear", .run = grouped_run, .adjoint = grouped_adjoint};

static Tensor *grouped_linear(Scope *s, const SortedPairs *pairs, Tensor *x, Tensor *weight, Tensor *bias) {
    const int experts = (int)width(pairs->starts) - 1;
    Node *node = NODE_NEW(s, &op_grouped, GroupedLinear, experts);
    GroupedLinear *op = node->operands;
    reads(node, op->starts, pairs->starts);
    reads(node, op->x, x);
    reads(node, op->weight, weight);
    reads(node, op->bias, bias);
    Tensor *y = writes(node, op->y, new_tensor(s, x->rows, weight->rows / experts, x->dtype));
    node->flops.per_token = 2.0 * (double)(pairs->top_k * width(y) * width(x));
    node_add(node);
    return y;
}

static void sum_run(Launch *launch, const void *operands) {
    launch->device->kernels->sum_pairs(launch, operands);
}

static void spread_run(Launch *launch, const void *operands) {
    launch->device->kernels->sum_pairs_backward(launch, operands);
}

static const Op op_sum_backward = {.name = "sum_pairs_backward", .run = spread_run};
static const Op op_spread_backward = {.name = "spread_tokens_backward", .run = sum_run};

static void sum_adjoint(Scope *s, const Node *forward) {
    Node *node = node_like(s, &op_sum_backward, forward);
    SumPairs *op = node->operands;
    reads_again(node, op->place_of);
    reads_again(node, op->weights);
    reads_again(node, op->terms);
    Tensor *dy = reads_gradient(node, op->dy, op->y), *base = forward_tensor(node, op->base);
    if (base) add_gradient(s, base, dy);
    gives_gradient(node, op->d_terms, op->terms);
    gives_gradient(node, op->d_weights, op->weights);
    node_add(node);
}

static void spread_adjoint(Scope *s, const Node *forward) {
    Node *node = node_like(s, &op_spread_backward, forward);
    SumPairs *op = node->operands;
    reads_again(node, op->place_of);
    reads_gradient(node, op->terms, op->d_terms);
    gives_gradient(node, op->y, op->dy);
    node_add(node);
}

static const Op op_sum = {.name = "sum_pairs", .run = sum_run, .adjoint = sum_adjoint};
static const Op op_spread = {.name = "spread_tokens", .run = spread_run, .adjoint = spread_adjoint};

static Tensor *spread_tokens(Scope *s, const SortedPairs *pairs, Tensor *x) {
    Node *node = NODE_NEW(s, &op_spread, SumPairs, pairs->top_k);
    SumPairs *op = node->operands;
    reads(node, op->place_of, pairs->place_of);
    reads(node, op->dy, x);
    Tensor *by_place = writes(node, op->d_terms, new_tensor(s, x->rows * pairs->top_k, x->cols, x->dtype));
    node_add(node);
    return by_place;
}

static Tensor *sum_pairs(Scope *s, const SortedPairs *pairs, Tensor *terms, Tensor *pair_weights, Tensor *base) {
    Node *node = NODE_NEW(s, &op_sum, SumPairs, pairs->top_k);
    SumPairs *op = node->operands;
    reads(node, op->place_of, pairs->place_of);
    reads(node, op->weights, pair_weights);
    reads(node, op->terms, terms);
    reads(node, op->base, base);
    Tensor *y = writes(node, op->y, new_tensor(s, pair_weights->rows, terms->cols, terms->dtype));
    node_add(node);
    return y;
}

/* `y` holds the product of x with the weight's rows from `first_row`. Adds the adapter of just those, if any. */
static Tensor *with_adapter(Scope *s, const SortedPairs *pairs, Tensor *x, Tensor *weight, int64_t first_row,
                            Tensor *y) {
    const AttachedList adapters = weight_adapters(s, weight);
    for (int64_t i = 0; i < adapters.count; i++) {
        const Attached *adapter = &adapters.items[i];
        if (adapter->first_row != first_row || adapter->b->rows != width(y) * (width(pairs->starts) - 1)) continue;
        Tensor *narrow = scaled(s, grouped_linear(s, pairs, x, adapter->a, NULL), adapter->scale);
        return combine(s, y, grouped_linear(s, pairs, narrow, adapter->b, NULL), y->dtype);
    }
    return y;
}

bool experts_have_adapters(Scope *s, const ExpertWeights *weights) {
    return weight_adapters(s, weights->w1).count + weight_adapters(s, weights->w2).count > 0;
}

Tensor *adapted_experts(Scope *s, Tensor *x, const SortedPairs *pairs, Tensor *pair_weights,
                        const ExpertWeights *weights, Tensor *base) {
    Scope *cheap = scope_transient(s, true);
    Tensor *w1 = weights->w1, *w2 = weights->w2, *up = NULL;
    x = spread_tokens(cheap, pairs, x);
    Tensor *hidden = with_adapter(s, pairs, x, w1, 0, grouped_linear(s, pairs, x, w1, weights->b1));
    if (weights->gated) {
        const int64_t inner = width(w2);
        up = with_adapter(s, pairs, x, w1, inner, columns(s, hidden, inner, inner));
        hidden = with_adapter(s, pairs, x, w1, 0, columns(s, hidden, 0, inner));
    }
    Tensor *active = activate(cheap, weights->function, hidden, up, weights->clamp);
    Tensor *terms = with_adapter(s, pairs, active, w2, 0, grouped_linear(s, pairs, active, w2, weights->b2));
    return sum_pairs(s, pairs, terms, pair_weights, base);
}
