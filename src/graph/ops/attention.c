#include "graph/ops/attention.h"

#include "graph/adjoint.h"
#include "graph/ops/collective.h"
#include "graph/ops/deal.h"

static void attention_run(Launch *launch, const void *operands) {
    launch->device->kernels->attention(launch, operands);
}

static void attention_backward_run(Launch *launch, const void *operands) {
    launch->device->kernels->attention_backward(launch, operands);
}

static void cache_store_run(Launch *launch, const void *operands) {
    launch->device->kernels->cache_store(launch, operands);
}

static void cache_attention_run(Launch *launch, const void *operands) {
    launch->device->kernels->cache_attention(launch, operands);
}

static const Op op_attention_backward = {.name = "attention_backward", .run = attention_backward_run};

static void attention_adjoint(Scope *s, const Node *forward) {
    Node *node = node_like(s, &op_attention_backward, forward);
    Attention *a = node->operands;
    reads_again(node, a->borders);
    reads_again(node, a->dropout.clock);
    reads_again(node, a->sinks);
    reads_again(node, a->q);
    reads_again(node, a->k);
    reads_again(node, a->v);
    reads_again(node, a->o);
    reads_again(node, a->log_sum);
    reads_gradient(node, a->d_o, a->o);
    gives_gradient(node, a->dq, a->q);
    gives_gradient(node, a->dk, a->k);
    gives_gradient(node, a->dv, a->v);
    if (needs_gradient(forward_tensor(node, a->sinks))) gives_gradient(node, a->d_sinks, a->sinks);
    node_add(node);
}

static const Op op_attention = {.name = "attention", .run = attention_run, .adjoint = attention_adjoint};
static const Op op_cache_store = {.name = "cache_store", .run = cache_store_run};
static const Op op_cache_attention = {.name = "cache_attention", .run = cache_attention_run};

static Node *attention_node(Scope *s, const Op *op, const AttentionInputs *inputs, const Batch *batch) {
    Node *node = NODE_NEW(s, op, Attention, .heads = (int)inputs->heads, .kv_heads = (int)inputs->kv_heads,
                          .key_dim = (int)(width(inputs->k) / inputs->kv_heads),
                          .value_dim = (int)(width(inputs->v) / inputs->kv_heads), .scale = inputs->scale,
                          .window = (int)inputs->window);
    Attention *a = node->operands;
    reads_borders(node, &a->borders, batch);
    reads(node, a->sinks, inputs->sinks);
    reads(node, a->q, inputs->q);
    reads(node, a->k, inputs->k);
    reads(node, a->v, inputs->v);
    if (op == &op_attention) return node;

    const int64_t capacity = a->cache_capacity = batch->shape.max_positions;
    updates(node, a->key_cache, cache_tensor(s, "keys", batch, capacity, width(inputs->k), inputs->k->dtype));
    updates(node, a->value_cache, cache_tensor(s, "values", batch, capacity, width(inputs->v), inputs->v->dtype));
    return node;
}

/* The inputs' heads are those from `first` on, of the tensor rank's `heads`. */
static Tensor *attend(Scope *s, const AttentionInputs *inputs, int64_t first, int64_t heads, const Batch *batch) {
    const Caching caching = batch->shape.caching;
    if (caching != CACHE_NONE) node_add(attention_node(s, &op_cache_store, inputs, batch));

    Node *node = attention_node(s, caching == CACHE_DECODE ? &op_cache_attention : &op_attention, inputs, batch);
    Attention *a = node->operands;
    const int64_t tokens = inputs->q->rows;
    Tensor *o = writes(node, a->o, new_tensor(s, tokens, inputs->heads * a->value_dim, inputs->q->dtype));
    if (caching != CACHE_DECODE) writes(node, a->log_sum, new_array(s, inputs->heads, tokens, DTYPE_F32));
    reads_dropout(node, &a->dropout, inputs->dropout, batch);
    const Group *tensor = tensor_group(s);
    const int64_t first_head = a->dropout.first_head = tensor->rank * heads + first;
    if (batch->shape.max_logits) {
        reads(node, a->is_real, batch->is_real);
        Tensor *of_all_heads = maximum_statistic(s, MAX_LOGIT_STATISTIC, tensor->size * heads, batch);
        updates(node, a->max_logit, of_all_heads ? columns(s, of_all_heads, first_head, inputs->heads) : NULL);
    }
    node->flops.per_pair = (double)(inputs->heads * (a->key_dim + a->value_dim)); /* two products, halved by the mask */
    node_add(node);
    return o;
}

Tensor *attention(Scope *s, const AttentionInputs *inputs, const Batch *batch) {
    if (!batch->context) return attend(s, inputs, 0, inputs->heads, batch);
    const HeadDeal deal = deal_heads(batch, inputs->heads, inputs->kv_heads);
    AttentionInputs own = *inputs;
    own.heads = deal.own.count;
    own.kv_heads = deal.own_groups;
    own.sinks = own_heads(s, &deal, inputs->sinks);
    own.q = spread_heads(s, &deal, inputs->q);
    own.k = spread_groups(s, &deal, inputs->k);
    own.v = spread_groups(s, &deal, inputs->v);
    return collect_heads(s, &deal, attend(s, &own, deal.own.first, inputs->heads, batch->whole));
}
