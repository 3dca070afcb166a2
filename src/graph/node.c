#include "graph/node.h"

Node *node_new(Scope *s, const Op *op, const void *operands, size_t bytes) {
    Arena *arena = s->graph->arena;
    Node *node = ARENA_NEW(arena, Node);
    *node = (Node){.op = op, .scope = s, .operands = arena_copy(arena, operands, bytes), .operand_bytes = bytes};
    return node;
}

Node *node_like(Scope *s, const Op *op, const Node *forward) {
    Node *node = node_new(s, op, forward->operands, forward->operand_bytes);
    node->forward = forward;
    node->traffic = forward->traffic;
    const double passes = op == forward->op ? 1 : 2; /* an adjoint has two products for each of the forward pass */
    node->flops = (Flops){passes * forward->flops.per_token, passes * forward->flops.per_pair};
    for (int64_t i = 0; i < forward->bindings.count; i++) binding_set(node, &forward->bindings.items[i], NULL);
    return node;
}

void node_add(Node *node) {
    bool differentiable = false;
    for (int64_t i = 0; i < node->bindings.count; i++) {
        const Binding *binding = &node->bindings.items[i];
        differentiable |= binding->access == ACCESS_READ && needs_gradient(binding->tensor);
    }
    for (int64_t i = 0; i < node->bindings.count; i++) {
        const Binding *binding = &node->bindings.items[i];
        if (binding->access != ACCESS_WRITE) continue;
        binding->tensor->base->producer = node;
        binding->tensor->base->needs_gradient |= differentiable && node->op->adjoint;
    }
    Graph *graph = node->scope->graph;
    graph->exchanges |= node->op->exchanges;
    LIST_PUSH(graph->arena, graph->nodes, node);
}

int64_t node_loop_end(const Graph *graph, int64_t number) {
    if (!graph->nodes.items[number]->op->repeats) return number + 1;
    while (!graph->nodes.items[number]->op->closes_loop) number++;
    return number + 1;
}

static size_t field_offset(const Node *node, const void *field) {
    const size_t offset = (size_t)((const char *)field - (const char *)node->operands);
    REQUIRE(offset < node->operand_bytes);
    return offset;
}

Tensor *node_bind(Node *node, Field field, Access access, Tensor *tensor) {
    if (!tensor) return NULL;
    REQUIRE(field.kind == FIELD_MATRIX || tensor->base->stride == tensor->cols || tensor->rows == 1);
    const Binding binding = {field_offset(node, field.address), field.kind, access, tensor};
    LIST_PUSH(node->scope->graph->arena, node->bindings, binding);
    binding_set(node, &binding, MEASURING_ADDRESS);
    return tensor;
}

static Binding *find_binding(const Node *node, const void *field) {
    const size_t offset = field_offset(node, field);
    for (int64_t i = 0; i < node->bindings.count; i++) {
        if (node->bindings.items[i].offset == offset) return &node->bindings.items[i];
    }
    return NULL;
}

Tensor *node_tensor(const Node *node, const void *field) {
    const Binding *binding = find_binding(node, field);
    return binding ? binding->tensor : NULL;
}

void node_unbind(Node *node, const void *field) {
    Binding *binding = find_binding(node, field);
    if (!binding) return;
    binding_set(node, binding, NULL);
    *binding = node->bindings.items[--node->bindings.count];
}

void binding_set(const Node *node, const Binding *binding, char *memory) {
    void *field = (char *)node->operands + binding->offset;
    const Tensor *x = binding->tensor;
    if (binding->kind == FIELD_MATRIX) {
        const Matrix whole = {memory, x->rows, x->base->cols, x->base->stride, x->dtype};
        *(Matrix *)field = memory ? matrix_columns(whole, x->first_col, x->cols) : (Matrix){0};
    } else if (binding->kind == FIELD_BORDERS) {
        Borders *borders = field; /* its capacities are settings, which stay */
        if (memory) *borders = borders_view(memory, borders->tokens, borders->longest);
    } else {
        if (memory) memory += (size_t)x->first_col * dtype_size(x->dtype);
        memcpy(field, &memory, sizeof memory);
    }
}
