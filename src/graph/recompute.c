#include "graph/recompute.h"

static void repeat_node(Scope *s, const Node *forward) {
    Node *copy = node_like(s, forward->op, forward);
    for (int64_t i = 0; i < forward->bindings.count; i++) {
        const Binding *binding = &forward->bindings.items[i];
        const Field field = {(char *)copy->operands + binding->offset, binding->kind};
        if (binding->access != ACCESS_UPDATE) node_bind(copy, field, binding->access, binding->tensor);
    }
    if (copy->op->simplify_copy) copy->op->simplify_copy(copy);

    for (int64_t i = 0; i < copy->bindings.count; i++) {
        Binding *binding = &copy->bindings.items[i];
        Tensor *original = binding->tensor;
        if (binding->access == ACCESS_READ) {
            binding->tensor = kept(s, original);
            if (original->base->fleeting) original->base->recomputed = NULL;
        } else {
            REQUIRE(original->base == original);
            binding->tensor = original->recomputed = new_like(s, original);
        }
    }
    node_add(copy);
}

Tensor *kept(Scope *s, Tensor *x) {
    if (!x) return NULL;
    x->base->is_kept |= !x->base->transient;
    if (!x->base->transient) return x;
    if (!x->base->recomputed) repeat_node(s, x->base->producer);
    return columns(s, x->base->recomputed, x->first_col, x->cols);
}

Tensor *rederivable(Tensor *y) {
    y->base->rederivable = true;
    return y;
}

static bool is_at_hand(const Tensor *base) {
    return base->transient ? base->recomputed != NULL : base->is_kept;
}

void node_add_reading_kept(Node *node, Field field, Tensor *x) {
    Graph *graph = node->scope->graph;
    Tensor *base = x->base;
    const bool worthwhile = base->transient || !graph->params->device->is_host;
    const bool waits = base->rederivable && needs_gradient(x) && worthwhile && !is_at_hand(base);
    node_bind(node, field, ACCESS_READ, waits ? x : kept(node->scope, x));
    if (waits) {
        LIST_PUSH(graph->arena, base->postponed, node);
    } else {
        node_add(node);
    }
}

Tensor *rederived(Scope *s, Tensor *y) {
    if (y->postponed.count == 0 || is_at_hand(y)) return NULL;
    y->transient = true;
    return y->recomputed = new_like(s, y);
}

void add_postponed_nodes(Scope *s, const Node *forward) {
    for (int64_t output = 0; output < forward->bindings.count; output++) {
        if (forward->bindings.items[output].access != ACCESS_WRITE) continue;
        Tensor *y = forward->bindings.items[output].tensor->base;
        for (int64_t i = 0; i < y->postponed.count; i++) {
            Node *node = y->postponed.items[i];
            for (int64_t b = 0; b < node->bindings.count; b++) {
                Binding *binding = &node->bindings.items[b];
                if (binding->tensor->base == y) binding->tensor = kept(s, binding->tensor);
            }
            node_add(node);
        }
        y->postponed.count = 0;
    }
}
