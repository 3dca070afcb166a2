#include "graph/ops/sampling.h"

static void draw_run(Launch *launch, const void *operands) {
    launch->device->kernels->draw_tokens(launch, operands);
}

static const Op op_draw = {.name = "draw_tokens", .run = draw_run};

Drawn draw_tokens(Scope *s, Tensor *logits, Tensor *draws) {
    Node *node = NODE_NEW(s, &op_draw, DrawTokens, .count = draws->rows);
    DrawTokens *op = node->operands;
    reads(node, op->logits, logits);
    reads(node, op->draws, draws);
    Drawn drawn;
    drawn.tokens = writes(node, op->tokens, new_array(s, 1, draws->rows, DTYPE_I32));
    drawn.logprobs = writes(node, op->logprobs, new_array(s, 1, draws->rows, DTYPE_F32));
    node_add(node);
    return drawn;
}

static void copy_run(Launch *launch, const void *operands) {
    launch->device->kernels->copy_slots(launch, operands);
}

static const Op op_copy = {.name = "copy_slots", .run = copy_run};

/* Several nodes may have made a tensor of one buffer. */
static bool is_first_of_cache(const Graph *graph, int64_t index) {
    const Buffer *buffer = graph->tensors.items[index]->buffer;
    if (!buffer || !buffer->is_cache) return false;
    for (int64_t i = 0; i < index; i++) {
        if (graph->tensors.items[i]->buffer == buffer) return false;
    }
    return true;
}

void copy_slots(Scope *s, Tensor *sources) {
    const int64_t slots = width(sources);
    for (int64_t i = 0; i < s->graph->tensors.count; i++) {
        if (!is_first_of_cache(s->graph, i)) continue;
        Tensor *cache = s->graph->tensors.items[i];
        Node *node =
            NODE_NEW(s, &op_copy, CopySlots, .slots = slots, .slot_bytes = (int64_t)tensor_bytes(cache) / slots);
        CopySlots *op = node->operands;
        reads(node, op->sources, sources);
        updates(node, op->cache, cache);
        node_add(node);
    }
}
