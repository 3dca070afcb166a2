#include "graph/recompute.h"

#include "graph/node.h"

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
    if (!x || !x->base->transient) return x;
    if (!x->base->recomputed) repeat_node(s, x->base->producer);
    return columns(s, x->base->recomputed, x->first_col, x->cols);
}
