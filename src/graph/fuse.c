#include "graph/fuse.h"

#include "graph/node.h"

static void forward_run(Launch *launch, const void *operands) {
    const bool taken = launch->device->kernels->linear_activate(launch, operands);
    REQUIRE(taken);
}

static void backward_run(Launch *launch, const void *operands) {
    const bool taken = launch->device->kernels->linear_activate_backward(launch, operands);
    REQUIRE(taken);
}

static const Op op_forward = {.name = "linear_activate", .run = forward_run};
static const Op op_backward = {.name = "linear_activate_backward", .run = backward_run};

static const Tensor *result_of(const Node *product) {
    return node_tensor(product, &((const Matmul *)product->operands)->c);
}

/* Whether `node`, which may have been taken out, binds `base`; with `changes`, other than to read it. */
static bool binds(const Node *node, const Tensor *base, bool changes) {
    for (int64_t i = 0; node && i < node->bindings.count; i++) {
        const Binding *binding = &node->bindings.items[i];
        if (binding->tensor->base == base && !(changes && binding->access == ACCESS_READ)) return true;
    }
    return false;
}

/* The number of the next node after `index`, before `end`, that binds `base`; or `end`. */
static int64_t next_user(const Graph *graph, int64_t index, int64_t end, const Tensor *base, bool changes) {
    do index++;
    while (index < end && !binds(graph->nodes.items[index], base, changes));
    return index;
}

static void adopt_bindings(Node *joined, const Node *part, size_t offset, const Tensor *left_out) {
    for (int64_t i = 0; i < part->bindings.count; i++) {
        Binding binding = part->bindings.items[i];
        binding.offset += offset;
        if (binding.tensor->base == left_out) {
            binding_set(joined, &binding, NULL);
        } else {
            LIST_PUSH(joined->scope->graph->arena, joined->bindings, binding);
        }
    }
}

/* NULL if the device does not take the pair. `activation` may be without bindings. */
static Node *join(const Node *product, const Node *activation) {
    const bool forward = activation->op->kind == OP_ACTIVATE;
    Node *node = NODE_NEW(product->scope, forward ? &op_forward : &op_backward, LinearActivate,
                          *(const Matmul *)product->operands, *(const Activate *)activation->operands);
    node->forward = product->forward;
    node->flops = product->flops;
    const Tensor *between = result_of(product)->base;
    adopt_bindings(node, product, offsetof(LinearActivate, product), forward ? NULL : between);
    adopt_bindings(node, activation, offsetof(LinearActivate, activate), between);

    Device *device = node->scope->graph->params->device;
    Launch launch = {.device = device, .measuring = true, .scratch = MEASURING_ADDRESS};
    const bool taken = forward ? device->kernels->linear_activate(&launch, node->operands)
                               : device->kernels->linear_activate_backward(&launch, node->operands);
    return taken ? node : NULL;
}

static bool is_columns_of(const Tensor *view, const Tensor *base, int64_t first, int64_t count) {
    return view && view->base == base && view->first_col == first && view->cols == count;
}

/* Whether node `index` may run just before node `later` instead. */
static bool can_wait(const Graph *graph, int64_t index, int64_t later) {
    for (int64_t i = index + 1; i < later; i++) {
        const Node *between = graph->nodes.items[i];
        if (between && (between->op->repeats || between->op->closes_loop)) return false;
    }
    const Node *node = graph->nodes.items[index];
    for (int64_t i = 0; i < node->bindings.count; i++) {
        if (next_user(graph, index, later, node->bindings.items[i].tensor->base, true) < later) return false;
    }
    return true;
}

/* The number of the activation that product `index` can be put off until, or -1. */
static int64_t find_activation(const Graph *graph, int64_t index) {
    const Node *product = graph->nodes.items[index];
    const Tensor *result = result_of(product)->base;
    const int64_t count = graph->nodes.count, end = index < graph->forward_nodes ? graph->forward_nodes : count;
    const int64_t user = next_user(graph, index, end, result, false);
    const bool is_whole = result->storage == STORAGE_PLANNED && result_of(product)->cols == result->cols;
    if (user == end || !is_whole || !can_wait(graph, index, user)) return -1;
    const Node *node = graph->nodes.items[user];
    const Activate *a = node->operands;
    const int64_t half = result->cols / 2;
    if (node->op->kind == OP_ACTIVATE) {
        const bool reads_halves = is_columns_of(node_tensor(node, &a->x), result, 0, half) &&
                                  is_columns_of(node_tensor(node, &a->up), result, half, result->cols - half);
        return reads_halves && result->cols % 2 == 0 ? user : -1;
    }
    const bool reads_alone = node->op->kind == OP_ACTIVATE_BACKWARD &&
                             is_columns_of(node_tensor(node, &a->dy), result, 0, result->cols) &&
                             next_user(graph, user, count, result, false) == count;
    return reads_alone ? user : -1;
}

/* A product that is computed again must give the same bits, and so takes the kernel that its original took. */
static void follow_original(Graph *graph, const Node *original, const Node *activation) {
    for (int64_t i = graph->forward_nodes; i < graph->nodes.count; i++) {
        const Node *copy = graph->nodes.items[i];
        if (!copy || copy->forward != original || copy->op != original->op) continue;
        graph->nodes.items[i] = join(copy, node_like(copy->scope, activation->op, activation));
        REQUIRE(graph->nodes.items[i]);
    }
}

static void close_gaps(Graph *graph) {
    int64_t kept = 0, forward = 0;
    for (int64_t i = 0; i < graph->nodes.count; i++) {
        if (graph->nodes.items[i]) graph->nodes.items[kept++] = graph->nodes.items[i];
        if (i < graph->forward_nodes) forward = kept;
    }
    graph->nodes.count = kept;
    graph->forward_nodes = forward;
}

void graph_fuse(Graph *graph) {
    if (!graph->params->device->kernels->linear_activate) return;
    Node **nodes = graph->nodes.items;
    for (int64_t i = graph->nodes.count - 1; i >= 0; i--) {
        const Node *product = nodes[i];
        const int64_t user = product->op->kind == OP_PRODUCT ? find_activation(graph, i) : -1;
        Node *joined = user >= 0 ? join(product, nodes[user]) : NULL;
        if (!joined) continue;
        if (i < graph->forward_nodes) follow_original(graph, product, nodes[user]);
        nodes[user] = joined;
        nodes[i] = NULL;
    }
    close_gaps(graph);
}
