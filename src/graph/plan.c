#include "graph/plan.h"

#include <stdlib.h>

#include "graph/node.h"

static void measure_scratch(Graph *graph) {
    Scope *root = scope_root(graph);
    for (int64_t i = 0; i < graph->nodes.count; i++) {
        Node *node = graph->nodes.items[i];
        Launch launch = {.device = graph->params->device, .measuring = true, .scratch = MEASURING_ADDRESS};
        if (node->op->run) node->op->run(&launch, node->operands);
        if (launch.scratch_used > 0) node->scratch = new_array(root, 1, (int64_t)launch.scratch_used, DTYPE_U8);
    }
}

static void note_use(Tensor *base, int64_t node) {
    if (base->container) base = base->container;
    base->first_use = min_i64(base->first_use, node);
    base->last_use = max_i64(base->last_use, node);
}

static void find_lifetimes(Graph *graph) {
    for (int64_t i = 0; i < graph->tensors.count; i++) {
        Tensor *x = graph->tensors.items[i];
        const bool always = x->storage == STORAGE_PINNED;
        x->first_use = always ? 0 : graph->nodes.count;
        x->last_use = always ? graph->nodes.count : -1;
    }
    for (int64_t i = 0; i < graph->nodes.count; i++) {
        const Node *node = graph->nodes.items[i];
        for (int64_t b = 0; b < node->bindings.count; b++) note_use(node->bindings.items[b].tensor->base, i);
        if (node->scratch) note_use(node->scratch, i);
    }
}

/* What a loop shares with the nodes around it must last through all its rounds. */
static void keep_through_loops(Graph *graph) {
    for (int64_t first = 0, end; first < graph->nodes.count; first = end) {
        end = node_loop_end(graph, first);
        for (int64_t i = first + 1; i < end; i++) {
            const Node *node = graph->nodes.items[i];
            for (int64_t b = 0; b < node->bindings.count; b++) {
                Tensor *base = node->bindings.items[b].tensor->base;
                if (base->container) base = base->container;
                if (base->first_use > first && base->last_use < end) continue;
                note_use(base, first);
                note_use(base, end - 1);
            }
        }
    }
}

static size_t padded_bytes(const Tensor *x) {
    return (size_t)round_up((int64_t)tensor_bytes(x), DEVICE_ALIGNMENT);
}

/* The longest-lived go first. What the backward pass reads nests like a stack, so it packs without gaps, and the
 * short-lived tensors then fill in above it. */
static int longest_lived_first(const void *left, const void *right) {
    const Tensor *a = *(Tensor *const *)left, *b = *(Tensor *const *)right;
    const int64_t life_a = a->last_use - a->first_use, life_b = b->last_use - b->first_use;
    if (life_a != life_b) return life_a > life_b ? -1 : 1;
    if (padded_bytes(a) != padded_bytes(b)) return padded_bytes(a) > padded_bytes(b) ? -1 : 1;
    return (a->first_use > b->first_use) - (a->first_use < b->first_use);
}

/* Where a few large tensors make the peak, small ones that are placed before them leave gaps that they do not fit. */
static int largest_first(const void *left, const void *right) {
    const size_t a = padded_bytes(*(Tensor *const *)left), b = padded_bytes(*(Tensor *const *)right);
    return a != b ? (a < b) - (a > b) : longest_lived_first(left, right);
}

/* A placed tensor. Placing searches these over and over, so they lie together. */
typedef struct Block {
    int64_t first_use, last_use;
    size_t offset, end;
} Block;

/* Puts `x` at the lowest offset at which it meets none of `placed`, which is sorted by offset. Returns its end. */
static size_t place_lowest(Tensor *x, Block *placed, int64_t count) {
    const size_t bytes = padded_bytes(x);
    size_t offset = 0;
    for (const Block *other = placed; other < placed + count; other++) {
        if (other->last_use < x->first_use || other->first_use > x->last_use) continue;
        if (other->offset >= offset + bytes) break;
        if (other->end > offset) offset = other->end;
    }
    int64_t place = count;
    for (; place > 0 && placed[place - 1].offset > offset; place--) placed[place] = placed[place - 1];
    placed[place] = (Block){x->first_use, x->last_use, offset, offset + bytes};
    x->offset = offset;
    return offset + bytes;
}

static size_t place_in_order(Graph *graph, bool in_slot, int (*compare)(const void *, const void *)) {
    Tensor **order = ARENA_ARRAY(graph->arena, Tensor *, graph->tensors.count);
    int64_t count = 0;
    for (int64_t i = 0; i < graph->tensors.count; i++) {
        Tensor *x = graph->tensors.items[i];
        const bool planned = x->storage == STORAGE_PLANNED || x->storage == STORAGE_PINNED;
        if (planned && x->last_use >= 0 && x->in_slot == in_slot) order[count++] = x;
    }
    qsort(order, (size_t)count, sizeof(Tensor *), compare);

    Block *placed = ARENA_ARRAY(graph->arena, Block, count);
    size_t total = 0;
    for (int64_t i = 0; i < count; i++) {
        const size_t end = place_lowest(order[i], placed, i);
        if (end > total) total = end;
    }
    return total;
}

/* Keeps the better of two placements. */
static size_t place_tensors(Graph *graph, bool in_slot) {
    const size_t by_life = place_in_order(graph, in_slot, longest_lived_first);
    size_t *offsets = ARENA_ARRAY(graph->arena, size_t, graph->tensors.count);
    for (int64_t i = 0; i < graph->tensors.count; i++) offsets[i] = graph->tensors.items[i]->offset;
    const size_t by_size = place_in_order(graph, in_slot, largest_first);
    if (by_size < by_life) return by_size;
    for (int64_t i = 0; i < graph->tensors.count; i++) graph->tensors.items[i]->offset = offsets[i];
    return by_life;
}

MemoryPlan graph_plan(Graph *graph) {
    measure_scratch(graph);
    find_lifetimes(graph);
    keep_through_loops(graph);
    for (int64_t i = 0; i < graph->tensors.count && graph->has_slots; i++) {
        Tensor *x = graph->tensors.items[i];
        x->in_slot = x->storage == STORAGE_PINNED ||
                     (x->first_use < graph->forward_nodes && x->last_use >= graph->forward_nodes);
    }
    return (MemoryPlan){place_tensors(graph, false), place_tensors(graph, true)};
}
