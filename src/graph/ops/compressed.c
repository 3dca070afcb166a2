#include "graph/ops/compressed.h"

#include "graph/adjoint.h"
#include "graph/ops/collective.h"
#include "graph/ops/deal.h"

static Series series_layout(int64_t ratio, const Batch *batch) {
    return (Series){.ratio = (int)ratio, .spacing = batch->shape.caching == CACHE_DECODE ? 1 : (int)ratio};
}

/* Of one document. Prefill and decoding must agree on this, to share their caches. */
static int64_t most_items(int64_t ratio, const Batch *batch) {
    const BatchShape *shape = &batch->shape;
    return max_i64(1, (shape->caching == CACHE_NONE ? shape->longest : shape->max_positions) / ratio);
}

/* Binds a series whose ring, named `name`, holds `ring` items of a document. 0 means all of them. */
static void reads_series(Node *node, Series *field, const char *name, Entries items, int64_t ring, const Batch *batch) {
    if (!items.rows) return;
    *field = series_layout(items.ratio, batch);
    reads(node, field->rows, items.rows);
    const int64_t all = most_items(items.ratio, batch), cached = ring > 0 ? min_i64(ring, all) : all;
    Tensor *cache = cache_tensor(node->scope, name, batch, cached, width(items.rows), items.rows->dtype);
    if (reads(node, field->cache, cache)) field->cached = (int)cached;
}

static Entries as_series(Tensor *tokens) {
    return (Entries){.rows = tokens, .ratio = 1};
}

static void store_run(Launch *launch, const void *operands) {
    launch->device->kernels->series_store(launch, operands);
}

static const Op op_store = {.name = "series_store", .run = store_run};

/* Follows `reader`, which has read the series in `field`. Does nothing without a cache. */
static void store_series(const Node *reader, const Series *field, const Batch *batch) {
    Tensor *cache = node_tensor(reader, &field->cache);
    if (!cache) return;
    Node *node = NODE_NEW(reader->scope, &op_store, SeriesStore, .series = *field);
    SeriesStore *op = node->operands;
    reads_borders(node, &op->borders, batch);
    reads(node, op->series.rows, node_tensor(reader, &field->rows));
    updates(node, op->series.cache, cache);
    node_add(node);
}

static void compress_run(Launch *launch, const void *operands) {
    launch->device->kernels->compress(launch, operands);
}

static void compress_backward_run(Launch *launch, const void *operands) {
    launch->device->kernels->compress_backward(launch, operands);
}

static const Op op_compress_backward = {.name = "compress_backward", .run = compress_backward_run};

static void compress_adjoint(Scope *s, const Node *forward) {
    Node *node = node_like(s, &op_compress_backward, forward);
    Compress *op = node->operands;
    reads_again(node, op->borders);
    reads_again(node, op->bias);
    reads_again(node, op->x.rows);
    reads_gradient(node, op->d_entries, op->entries.rows);
    gives_gradient(node, op->dx, op->x.rows);
    gives_gradient(node, op->d_bias, op->bias);
    node_add(node);
}

static const Op op_compress = {.name = "compress", .run = compress_run, .adjoint = compress_adjoint};

Entries compress(Scope *s, Tensor *x, Tensor *bias, int64_t windows, const Batch *batch) {
    REQUIRE(width(x) == 2 * width(bias) && width(bias) % windows == 0);
    x = gather_over(scope_transient(s, true), batch->context, x);
    batch = batch->whole;
    Entries entries = {.ratio = bias->rows};
    Node *node = NODE_NEW(s, &op_compress, Compress, .windows = (int)windows, .size = width(bias) / windows,
                          .entries = series_layout(entries.ratio, batch));
    Compress *op = node->operands;
    reads_borders(node, &op->borders, batch);
    reads(node, op->bias, bias);
    reads(node, op->positions, batch->positions);
    reads_series(node, &op->x, "unpooled", as_series(x), windows * entries.ratio, batch);
    const int64_t rows = ceil_div(x->rows, op->entries.spacing);
    entries.rows = writes(node, op->entries.rows, new_tensor(s, rows, op->size, x->dtype));
    entries.positions = writes(node, op->entry_positions, new_array(s, 1, rows, DTYPE_I32));
    node_add(node);
    store_series(node, &op->x, batch);
    return entries;
}

static void select_run(Launch *launch, const void *operands) {
    launch->device->kernels->select_entries(launch, operands);
}

static const Op op_select = {.name = "select_entries", .run = select_run};

Tensor *select_entries(Scope *s, Tensor *q, Tensor *weights, Entries keys, int64_t count, const Batch *batch) {
    q = gather_over(s, batch->context, q);
    weights = gather_over(s, batch->context, weights);
    batch = batch->whole;
    Node *node = NODE_NEW(s, &op_select, SelectEntries, .count = (int)min_i64(count, most_items(keys.ratio, batch)));
    SelectEntries *op = node->operands;
    reads_borders(node, &op->borders, batch);
    reads(node, op->q, q);
    reads(node, op->weights, weights);
    reads_series(node, &op->keys, "keys", keys, 0, batch);
    Tensor *chosen = writes(node, op->chosen, new_array(s, q->rows, op->count, DTYPE_I32));
    node->flops.per_pair = 2.0 * (double)width(q) / (double)keys.ratio;
    node_add(node);
    store_series(node, &op->keys, batch);
    return chosen;
}

static void attention_run(Launch *launch, const void *operands) {
    launch->device->kernels->sparse_attention(launch, operands);
}

static void attention_backward_run(Launch *launch, const void *operands) {
    launch->device->kernels->sparse_attention_backward(launch, operands);
}

static const Op op_attention_backward = {.name = "sparse_attention_backward", .run = attention_backward_run};

static void attention_adjoint(Scope *s, const Node *forward) {
    Node *node = node_like(s, &op_attention_backward, forward);
    SparseAttention *op = node->operands;
    reads_again(node, op->borders);
    reads_again(node, op->dropout.clock);
    reads_again(node, op->sinks);
    reads_again(node, op->q);
    reads_again(node, op->tokens.rows);
    reads_again(node, op->entries.rows);
    reads_again(node, op->chosen);
    reads_again(node, op->o);
    reads_again(node, op->log_sum);
    reads_gradient(node, op->d_o, op->o);
    gives_gradient(node, op->dq, op->q);
    gives_gradient(node, op->d_tokens, op->tokens.rows);
    gives_gradient(node, op->d_entries, op->entries.rows);
    gives_gradient(node, op->d_sinks, op->sinks);
    node_add(node);
}

static const Op op_attention = {.name = "sparse_attention", .run = attention_run, .adjoint = attention_adjoint};

/* Megatron's count: a whole window for every token, and the mean number of chosen entries over a whole row. */
static Flops attention_flops(const SparseInputs *inputs, const Batch *batch) {
    const double per_key = 4.0 * (double)width(inputs->q), ratio = (double)inputs->entries.ratio;
    Flops flops = {.per_token = per_key * (double)inputs->window};
    if (inputs->chosen) {
        const double row = (double)batch->shape.longest;
        const double most = (double)min_i64(width(inputs->chosen), batch->shape.longest / inputs->entries.ratio);
        flops.per_token += per_key * most * (1 - ratio * most / (2 * row));
    } else if (inputs->entries.rows) {
        flops.per_pair = per_key / (2 * ratio);
    }
    return flops;
}

static Tensor *attend(Scope *s, const SparseInputs *inputs, int64_t first_head, const Batch *batch) {
    Node *node = NODE_NEW(s, &op_attention, SparseAttention, .heads = (int)width(inputs->sinks),
                          .head_dim = (int)width(inputs->tokens), .window = (int)inputs->window, .scale = inputs->scale,
                          .chosen_count = inputs->chosen ? (int)width(inputs->chosen) : 0);
    SparseAttention *op = node->operands;
    reads_borders(node, &op->borders, batch);
    reads_dropout(node, &op->dropout, inputs->dropout, batch);
    op->dropout.first_head = first_head;
    reads(node, op->sinks, inputs->sinks);
    reads(node, op->q, inputs->q);
    reads(node, op->chosen, inputs->chosen);
    reads_series(node, &op->tokens, "window", as_series(inputs->tokens), inputs->window, batch);
    reads_series(node, &op->entries, "entries", inputs->entries, 0, batch);
    Tensor *o = writes(node, op->o, new_like(s, inputs->q));
    writes(node, op->log_sum, new_array(s, o->rows, op->heads, DTYPE_F32));
    node->flops = attention_flops(inputs, batch);
    node_add(node);
    store_series(node, &op->tokens, batch);
    store_series(node, &op->entries, batch);
    return o;
}

Tensor *sparse_attention(Scope *s, const SparseInputs *inputs, const Batch *batch) {
    const int64_t heads = width(inputs->sinks), first_head = tensor_group(s)->rank * heads;
    if (!batch->context) return attend(s, inputs, first_head, batch);
    const HeadDeal deal = deal_heads(batch, heads, 1);
    SparseInputs own = *inputs;
    own.sinks = own_heads(s, &deal, inputs->sinks);
    own.q = spread_heads(s, &deal, inputs->q);
    own.tokens = gather_over(s, batch->context, inputs->tokens);
    return collect_heads(s, &deal, attend(s, &own, first_head + deal.own.first, batch->whole));
}
