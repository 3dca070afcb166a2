#include "graph/sharding.h"

#include "graph/buckets.h"
#include "graph/node.h"

typedef struct BucketMove {
    ParamStore *store;
    Bucket *bucket;
    char *whole;
} BucketMove;

static void start_sum_run(Launch *launch, const void *operands) {
    const BucketMove *op = operands;
    if (!launch->measuring && op->store->last_gradients) bucket_start_sum(op->store, op->bucket);
}

static void start_gather_run(Launch *launch, const void *operands) {
    const BucketMove *op = operands;
    if (launch->measuring) return;
    Bucket *bucket = op->bucket;
    const DType dtype = bucket->params.items[0]->dtype;
    const Extent own = bucket_own(bucket);
    launch->device->copy(launch->device, op->whole + (size_t)own.first * dtype_size(dtype),
                         bucket->arrays[ARRAY_WORKING], (size_t)own.count * dtype_size(dtype));
    gather_parts(bucket->sharers, op->whole, bucket->cuts, dtype, &bucket->weights);
}

static void await_gather_run(Launch *launch, const void *operands) {
    ticket_await(&((const BucketMove *)operands)->bucket->weights);
}

static void clear_run(Launch *launch, const void *operands) {
    const BucketMove *op = operands;
    if (!launch->measuring) launch->device->clear(launch->device, op->whole, (size_t)op->bucket->count * sizeof(float));
}

static void start_scatter_run(Launch *launch, const void *operands) {
    const BucketMove *op = operands;
    Bucket *bucket = op->bucket;
    if (!launch->measuring) reduce_parts(bucket->sharers, op->whole, bucket->cuts, DTYPE_F32, &bucket->gradients);
}

static void finish_scatter_run(Launch *launch, const void *operands) {
    const BucketMove *op = operands;
    if (launch->measuring) return;
    ticket_await(&op->bucket->gradients);
    const Extent own = bucket_own(op->bucket);
    add_floats(launch->device, bucket_own_gradients(op->bucket), (const float *)op->whole + own.first, own.count, 1);
}

static const Op op_start_sum = {.name = "sum_gradients", .run = start_sum_run};
static const Op op_start_gather = {.name = "gather_weights", .run = start_gather_run, .exchanges = true};
static const Op op_await_gather = {.name = "gather_weights", .run = await_gather_run};
static const Op op_clear = {.name = "clear_gradients", .run = clear_run};
static const Op op_start_scatter = {.name = "sum_gradients", .run = start_scatter_run, .exchanges = true};
static const Op op_finish_scatter = {.name = "sum_gradients", .run = finish_scatter_run};

typedef LIST(Node *) NodeList;

/* The nodes from the first that uses a unit until the first that uses only others. */
typedef struct Period {
    int64_t first, end;
    bool backward;
    NodeList before, after;
} Period;

typedef struct Weaver {
    Graph *graph;
    LIST(Period) periods;
} Weaver;

static const Param *bound_param(const Binding *binding) {
    return binding->tensor->base->storage == STORAGE_PARAM ? binding->tensor->base->param : NULL;
}

static bool is_gradient(const Binding *binding) {
    return binding->tensor->base->array == ARRAY_GRADIENT;
}

/* `current` if the node uses that unit or none; else one that it uses. */
static int unit_used(const Node *node, int current) {
    int unit = current;
    for (int64_t i = 0; i < node->bindings.count; i++) {
        const Param *param = bound_param(&node->bindings.items[i]);
        if (param && param->unit == current) return current;
        if (param) unit = param->unit;
    }
    return unit;
}

/* A loop is never cut, since what is put between periods must run once. */
static void find_periods(Weaver *w, int64_t first, int64_t end, bool backward) {
    int current = -1;
    LIST_PUSH(w->graph->arena, w->periods, (Period){first, end, backward});
    for (int64_t start = first; start < end;) {
        const int64_t next = node_loop_end(w->graph, start);
        int unit = current;
        for (int64_t i = start; i < next; i++) unit = unit_used(w->graph->nodes.items[i], unit);
        if (unit != current && current >= 0) {
            w->periods.items[w->periods.count - 1].end = start;
            LIST_PUSH(w->graph->arena, w->periods, (Period){start, end, backward});
        }
        current = unit;
        start = next;
    }
}

static bool period_uses(const Weaver *w, int64_t period, int unit, bool gradients) {
    const Period *p = &w->periods.items[period];
    for (int64_t i = p->first; i < p->end; i++) {
        const Node *node = w->graph->nodes.items[i];
        for (int64_t b = 0; b < node->bindings.count; b++) {
            const Param *param = bound_param(&node->bindings.items[b]);
            if (param && param->unit == unit && is_gradient(&node->bindings.items[b]) == gradients) return true;
        }
    }
    return false;
}

static bool are_neighbours(const Weaver *w, int64_t period, int64_t other) {
    return other >= 0 && other < w->periods.count &&
           w->periods.items[other].backward == w->periods.items[period].backward;
}

static Node *add_move(Weaver *w, NodeList *place, const Op *op, Bucket *bucket, Tensor *whole) {
    Node *node = NODE_NEW(scope_root(w->graph), op, BucketMove, w->graph->params, bucket);
    BucketMove *move = node->operands;
    updates(node, move->whole, whole);
    LIST_PUSH(w->graph->arena, *place, node);
    return node;
}

static void note_traffic(Node *node, const Bucket *bucket, DType dtype) {
    const double others = 1 - 1.0 / bucket->sharers->size;
    node->traffic =
        (Traffic){bucket->sharers, others * (double)bucket->count * (double)dtype_size(dtype), .beside = true};
}

/* Makes the periods' nodes find the bucket's weights, or its gradients, inside a new tensor. */
static Tensor *stand_in(Weaver *w, Extent periods, const Bucket *bucket, bool gradients) {
    Scope *s = scope_root(w->graph);
    Tensor *whole = new_array(s, 1, bucket->count, gradients ? DTYPE_F32 : bucket->params.items[0]->dtype);
    const int64_t end = w->periods.items[periods.first + periods.count - 1].end;
    for (int64_t i = w->periods.items[periods.first].first; i < end; i++) {
        const Node *node = w->graph->nodes.items[i];
        for (int64_t b = 0; b < node->bindings.count; b++) {
            Binding *binding = &node->bindings.items[b];
            const Param *param = bound_param(binding);
            if (!param || param->bucket != bucket || is_gradient(binding) != gradients) continue;
            const Tensor *view = binding->tensor;
            Tensor *part = tensor_inside(s, whole, param->offset, view->base);
            binding->tensor = columns(s, part, view->first_col, view->cols);
        }
    }
    return whole;
}

static void serve_visit(Weaver *w, Extent visit, Bucket *bucket, bool gradients) {
    const int64_t last = visit.first + visit.count - 1;
    Period *periods = w->periods.items;
    Tensor *whole = stand_in(w, visit, bucket, gradients);
    if (gradients) {
        add_move(w, &periods[visit.first].before, &op_clear, bucket, whole);
        note_traffic(add_move(w, &periods[last].after, &op_start_scatter, bucket, whole), bucket, whole->dtype);
        add_move(w, &periods[last + are_neighbours(w, last, last + 1)].after, &op_finish_scatter, bucket, whole);
    } else {
        Period *earlier = &periods[visit.first - are_neighbours(w, visit.first, visit.first - 1)];
        note_traffic(add_move(w, &earlier->before, &op_start_gather, bucket, whole), bucket, whole->dtype);
        add_move(w, &periods[visit.first].before, &op_await_gather, bucket, whole);
    }
}

/* The next run of periods from `first` on that use the unit, with gaps of one at most; empty if there is none. */
static Extent next_visit(const Weaver *w, int64_t first, int unit, bool gradients) {
    while (first < w->periods.count && !period_uses(w, first, unit, gradients)) first++;
    if (first == w->periods.count) return (Extent){0};
    int64_t last = first;
    for (int64_t p = first + 1; p <= last + 2 && are_neighbours(w, first, p); p++) {
        if (period_uses(w, p, unit, gradients)) last = p;
    }
    return (Extent){first, last - first + 1};
}

/* A visit serves all the unit's buckets, used or not, so that ranks whose graphs differ in a bias still agree. */
static void serve_unit(Weaver *w, int unit, bool gradients) {
    const ParamStore *store = w->graph->params;
    int64_t last_use = -1;
    for (Extent visit = next_visit(w, 0, unit, gradients); visit.count > 0;
         visit = next_visit(w, last_use + 1, unit, gradients)) {
        last_use = visit.first + visit.count - 1;
        for (int64_t i = 0; i < store->buckets.count; i++) {
            Bucket *bucket = store->buckets.items[i];
            const Param *param = bucket->params.items[0];
            const bool parted =
                gradients ? bucket->sharding >= SHARDS_GRADIENTS && !param->frozen : bucket->sharding == SHARDS_WEIGHTS;
            if (param->unit == unit && parted) serve_visit(w, visit, bucket, gradients);
        }
    }
    if (!gradients || last_use < 0) return;
    while (!w->periods.items[last_use].backward) last_use++;
    for (int64_t i = 0; i < store->buckets.count; i++) {
        Bucket *bucket = store->buckets.items[i];
        const Param *param = bucket->params.items[0];
        if (param->unit != unit || param->at_both_ends || bucket->copies->size == 1) continue;
        add_move(w, &w->periods.items[last_use].after, &op_start_sum, bucket, NULL);
    }
}

/* What starts an exchange goes before what waits for one. */
static void append_moves(Graph *graph, NodeList moves) {
    for (int waits = 0; waits < 2; waits++) {
        for (int64_t i = 0; i < moves.count; i++) {
            const Op *op = moves.items[i]->op;
            if ((op == &op_await_gather || op == &op_finish_scatter) == waits) node_add(moves.items[i]);
        }
    }
}

void graph_add_sharding(Graph *graph) {
    ParamStore *store = graph->params;
    if (store->mesh->layout.ranks == 1) return;
    buckets_arrange(store);
    Weaver w = {graph};
    find_periods(&w, 0, graph->forward_nodes, false);
    find_periods(&w, graph->forward_nodes, graph->nodes.count, true);
    int units = 0;
    for (int64_t i = 0; i < store->list.count; i++) units = (int)max_i64(units, store->list.items[i]->unit + 1);
    for (int unit = 0; unit < units; unit++) {
        if (store->mesh->layout.sharding == SHARDS_WEIGHTS) serve_unit(&w, unit, false);
        serve_unit(&w, unit, true);
    }

    Node **nodes = arena_copy(graph->arena, graph->nodes.items, (size_t)graph->nodes.count * sizeof(Node *));
    graph->nodes.count = 0;
    for (int64_t p = 0; p < w.periods.count; p++) {
        const Period *period = &w.periods.items[p];
        append_moves(graph, period->before);
        for (int64_t i = period->first; i < period->end; i++) LIST_PUSH(graph->arena, graph->nodes, nodes[i]);
        append_moves(graph, period->after);
        if (!period->backward) graph->forward_nodes = graph->nodes.count;
    }
}
