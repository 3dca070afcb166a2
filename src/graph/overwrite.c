#include "graph/overwrite.h"

#include "base/random.h"
#include "graph/node.h"

static Param *gradient_owner(const Binding *binding) {
    const Tensor *base = binding->tensor->base;
    return base->storage == STORAGE_PARAM && base->array == ARRAY_GRADIENT ? base->param : NULL;
}

static bool can_overwrite(const Node *node) {
    bool any = false;
    for (int64_t i = 0; node->op->set_overwrite && i < node->bindings.count; i++) {
        const Binding *binding = &node->bindings.items[i];
        const Param *param = gradient_owner(binding);
        if (!param || binding->kind != FIELD_MATRIX) continue;
        if (!param->gradient_stale || binding->tensor->rows * binding->tensor->cols != param->share_count) return false;
        any = true;
    }
    return any;
}

uint64_t choose_overwriting_nodes(const Graph *graph, int64_t first, int64_t end) {
    uint64_t hash = 0;
    bool in_loop = false;
    for (int64_t n = first; graph->differentiable && n < end; n++) {
        const Node *node = graph->nodes.items[n];
        in_loop = node->op->repeats || (in_loop && !node->op->closes_loop);
        const bool overwrites = !in_loop && can_overwrite(node);
        if (node->op->set_overwrite) node->op->set_overwrite(node->operands, overwrites);
        if (overwrites) hash = random_bits(hash, (uint64_t)n) | 1;
        for (int64_t i = 0; i < node->bindings.count; i++) {
            const Binding *binding = &node->bindings.items[i];
            Param *param = gradient_owner(binding);
            if (!param) continue;
            if (overwrites && binding->kind == FIELD_MATRIX) param->gradient_stale = false;
            param_settle_gradient(graph->params, param);
        }
    }
    return hash;
}
