#include "graph/graph.h"

#include "graph/node.h"

Graph *graph_new(Arena *arena, ParamStore *params, BufferStore *buffers, bool differentiable) {
    Graph *graph = ARENA_NEW(arena, Graph);
    *graph = (Graph){.arena = arena, .params = params, .buffers = buffers, .differentiable = differentiable};
    return graph;
}

static void add_flops(Flops *total, const Graph *graph, int64_t first, int64_t end, double sign) {
    for (int64_t i = first; i < end; i++) {
        total->per_token += sign * graph->nodes.items[i]->flops.per_token;
        total->per_pair += sign * graph->nodes.items[i]->flops.per_pair;
    }
}

Flops graph_flops(const Graph *graph) {
    Flops total = graph->convention;
    add_flops(&total, graph, 0, graph->forward_nodes, 1);
    return total;
}

void graph_count_as(Graph *graph, int64_t first, Flops flops) {
    add_flops(&graph->convention, graph, first, graph->nodes.count, -1);
    graph->convention.per_token += flops.per_token;
    graph->convention.per_pair += flops.per_pair;
}

Scope *scope_root(Graph *graph) {
    const Scope root = {.graph = graph, .prefix = ""};
    return arena_copy(graph->arena, &root, sizeof root);
}

Scope *scope_transient(const Scope *s, bool transient) {
    Scope *copy = arena_copy(s->graph->arena, s, sizeof *s);
    copy->transient |= transient;
    return copy;
}

Scope *scope_fleeting(const Scope *s) {
    Scope *copy = scope_transient(s, true);
    copy->fleeting = true;
    return copy;
}

Scope *scope_part(const Scope *s, const char *part) {
    return scope_transient(s, string_list_has(s->graph->recomputed_parts, part));
}

Scope *scope_child(const Scope *s, const char *name) {
    Scope *child = scope_transient(s, false);
    child->prefix = arena_printf(s->graph->arena, "%s%s.", s->prefix, name);
    return child;
}

const char *scope_name(const Scope *s, const char *name) {
    return arena_printf(s->graph->arena, "%s%s", s->prefix, name);
}

Tensor *new_array(Scope *s, int64_t rows, int64_t cols, DType dtype) {
    REQUIRE(rows > 0 && cols > 0);
    Tensor *x = ARENA_NEW(s->graph->arena, Tensor);
    *x = (Tensor){.rows = rows,
                  .cols = cols,
                  .stride = cols,
                  .dtype = dtype,
                  .base = x,
                  .transient = s->transient,
                  .fleeting = s->fleeting};
    LIST_PUSH(s->graph->arena, s->graph->tensors, x);
    return x;
}

Tensor *new_tensor(Scope *s, int64_t rows, int64_t cols, DType dtype) {
    /* Wide rows start on a cache line; narrow ones are not worth the padding. */
    enum { WIDE = 256, LINE_BYTES = 128 };
    Tensor *x = new_array(s, rows, cols, dtype);
    if (cols >= WIDE) x->stride = round_up(cols, LINE_BYTES / (int64_t)dtype_size(dtype));
    return x;
}

Tensor *new_like(Scope *s, const Tensor *model) {
    const bool unpadded = model->base->stride == model->cols;
    Tensor *x = (unpadded ? new_array : new_tensor)(s, model->rows, model->cols, model->dtype);
    x->sections = model->sections;
    return x;
}

Tensor *pinned(Tensor *array) {
    REQUIRE(array->base == array && array->stride == array->cols);
    array->storage = STORAGE_PINNED;
    array->transient = false;
    return array;
}

Tensor *param_tensor(Scope *s, const char *name, const ParamSpec *spec) {
    Param *declared = params_declare(s->graph->params, scope_name(s, name), spec);
    const int64_t cols = declared->share.shape[declared->rank - 1];
    Tensor *x = new_array(scope_root(s->graph), declared->share_count / cols, cols, declared->dtype);
    x->storage = STORAGE_PARAM;
    x->param = declared;
    x->array = ARRAY_WORKING;
    x->needs_gradient = s->graph->differentiable && !declared->frozen;
    return x;
}

Tensor *buffer_tensor(Scope *s, const char *name, int64_t rows, int64_t cols, DType dtype) {
    Tensor *x = new_array(scope_root(s->graph), rows, cols, dtype);
    x->storage = STORAGE_BUFFER;
    x->buffer = buffers_declare(s->graph->buffers, scope_name(s, name), tensor_bytes(x));
    x->buffer->dtype = dtype;
    return x;
}

Tensor *tensor_inside(Scope *s, Tensor *container, int64_t first, const Tensor *model) {
    Tensor *x = new_array(s, model->rows, model->cols, model->dtype);
    x->storage = STORAGE_INSIDE;
    x->container = container;
    x->offset = (size_t)first * dtype_size(container->dtype);
    return x;
}

Tensor *columns(Scope *s, Tensor *x, int64_t first, int64_t count) {
    REQUIRE(first >= 0 && count > 0 && first + count <= x->cols);
    Tensor *view = ARENA_NEW(s->graph->arena, Tensor);
    *view = (Tensor){.rows = x->rows, .cols = count, .dtype = x->dtype, .base = x->base};
    view->first_col = x->first_col + first;
    view->detached = x->detached;
    return view;
}

Tensor *sections(Scope *s, Tensor *x, int first, int last) {
    REQUIRE(first <= last && last < x->sections.count);
    int64_t start = 0, count = 0;
    for (int i = 0; i < first; i++) start += x->sections.items[i].size;
    for (int i = first; i <= last; i++) count += x->sections.items[i].size;
    if (count == 0) return NULL;
    Tensor *view = columns(s, x, start, count);
    view->sections = (Sections){x->sections.items + first, last - first + 1};
    return view;
}

Tensor *section(Scope *s, Tensor *x, int index) {
    return sections(s, x, index, index);
}

Tensor *detached(Scope *s, Tensor *x) {
    Tensor *view = columns(s, x, 0, x->cols);
    view->detached = true;
    return view;
}

size_t tensor_bytes(const Tensor *base) {
    return (size_t)(base->rows * base->stride) * dtype_size(base->dtype);
}
