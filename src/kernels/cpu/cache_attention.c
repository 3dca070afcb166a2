/* Attention over the caches. A batch of prompts goes through the blocked kernel. A decoding step has one query a head,
 * which would fill one lane of it, so there the vectors run along the head's channels instead. */
#include "kernels/cpu/attention_block.h"

static void store_rows(const void *arguments, const Task *task) {
    const Attention *op = arguments;
    for (int64_t t = task->first; t < task->end; t++) {
        const Document *document = &op->borders.documents[op->borders.document_of[t]];
        if (document->slot < 0) continue;
        const int64_t row = document->slot * op->cache_capacity + document->past + t - document->start;
        row_copy(float_row(op->key_cache, row), float_row(op->k, t), op->k.cols);
        row_copy(float_row(op->value_cache, row), float_row(op->v, t), op->v.cols);
    }
}

void cpu_cache_store(Launch *launch, const Attention *op) {
    run_tasks(launch, work_on_rows(op->k.rows, op->k.cols + op->v.cols), store_rows, op);
}

static void attend_one_query(const void *arguments, const Task *task) {
    const Attention *op = arguments;
    const int64_t t = task->index / op->heads, head = task->index % op->heads;
    const Document *document = &op->borders.documents[t];
    const float *q = float_row(op->q, t) + head * op->key_dim;
    float *o = float_row(op->o, t) + head * op->value_dim, *weights = task->workspace;
    row_clear(o, op->value_dim);
    if (document->slot < 0) return;

    const KeySource source = attention_keys(op, document, head, true);
    const int64_t first = attention_first_visible(op, source.past), keys = source.past + 1 - first;
    for (int64_t j = 0; j < keys; j++) weights[j] = op->scale * row_dot(q, tile_row(source.k, first + j), op->key_dim);
    weights[keys] = op->sinks ? op->sinks[head] : -INFINITY;
    const float largest = row_largest(weights, keys + 1);
    for (int64_t j = 0; j <= keys; j += LANES) {
        vec_store(weights + j, vec_exp(vec_load_part(weights + j, keys + 1 - j) - largest));
    }
    const float share = 1 / row_sum(weights, keys + 1);
    for (int64_t j = 0; j < keys; j++) row_add(o, tile_row(source.v, first + j), share * weights[j], op->value_dim);
}

void cpu_cache_attention(Launch *launch, const Attention *op) {
    if (op->borders.longest > 1) {
        attend_in_blocks(launch, op, true);
        return;
    }
    const Work work = {.items = op->borders.tokens * op->heads, .workspace = whole_vectors(op->cache_capacity + 1)};
    run_tasks(launch, work, attend_one_query, op);
}
