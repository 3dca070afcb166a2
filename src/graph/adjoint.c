#include "graph/adjoint.h"

#include "graph/ops/combine.h"

typedef struct Share {
    int64_t first_col;
    Tensor *value;
} Share;

struct Gradient {
    Tensor *sum;         /* NULL until a share is written in place */
    LIST(Share) placed;  /* views of `sum`, which do not overlap */
    LIST(Share) waiting; /* to be added when the gradient is read */
};

static Gradient *gradient_state(Scope *s, Tensor *x) {
    REQUIRE(x->base->storage != STORAGE_PARAM);
    if (!x->base->gradient) x->base->gradient = ARENA_NEW(s->graph->arena, Gradient);
    return x->base->gradient;
}

void add_gradient(Scope *s, Tensor *x, Tensor *gradient) {
    REQUIRE(gradient->rows == x->rows && gradient->cols == x->cols);
    if (!needs_gradient(x)) return;
    Gradient *state = gradient_state(s, x);
    LIST_PUSH(s->graph->arena, state->waiting, (Share){x->first_col, gradient});
}

/* The placed share that starts first among those that reach past `column`, or NULL. */
static const Share *next_placed(const Gradient *state, int64_t column) {
    const Share *next = NULL;
    for (int64_t i = 0; i < state->placed.count; i++) {
        const Share *share = &state->placed.items[i];
        if (share->first_col + share->value->cols > column && (!next || share->first_col < next->first_col))
            next = share;
    }
    return next;
}

/* Claims some columns of the sum for one writer; NULL if another has any of them. */
static Tensor *claim(Scope *s, Tensor *base, int64_t first, int64_t count) {
    Gradient *state = gradient_state(s, base);
    const Share *next = next_placed(state, first);
    if (next && next->first_col < first + count) return NULL;
    if (!state->sum) state->sum = new_like(scope_root(s->graph), base);
    Tensor *view = columns(s, state->sum, first, count);
    LIST_PUSH(s->graph->arena, state->placed, (Share){first, view});
    return view;
}

static Tensor *param_gradient(Scope *s, const Tensor *weight) {
    if (!needs_gradient(weight)) return NULL;
    Tensor *gradient = new_array(scope_root(s->graph), weight->rows, weight->base->cols, DTYPE_F32);
    gradient->storage = STORAGE_PARAM;
    gradient->param = weight->base->param;
    gradient->array = ARRAY_GRADIENT;
    return weight->base == weight ? gradient : columns(s, gradient, weight->first_col, weight->cols);
}

Tensor *gradient_share(Scope *s, Tensor *x) {
    if (!x) return NULL;
    if (x->base->storage == STORAGE_PARAM) return param_gradient(s, x);
    Tensor *share = needs_gradient(x) ? claim(s, x->base, x->first_col, x->cols) : NULL;
    if (share) return share;
    share = new_like(scope_root(s->graph), x);
    add_gradient(s, x, share);
    return share;
}

static void clear_unclaimed(Scope *s, Tensor *base) {
    for (int64_t column = 0; column < base->cols;) {
        const Share *next = next_placed(base->gradient, column);
        const int64_t end = next ? next->first_col : base->cols;
        const int64_t resume = next ? end + next->value->cols : end;
        if (end > column) combine_into(s, claim(s, base, column, end - column), NULL, NULL);
        column = resume;
    }
}

Tensor *gradient_of(Scope *s, Tensor *x, bool optional) {
    if (!x || (optional && !x->gradient)) return NULL;
    REQUIRE(x->base == x);
    Gradient *state = gradient_state(s, x);
    if (!state->sum && state->waiting.count == 1) {
        Tensor *only = state->waiting.items[0].value;
        if (only->cols == x->cols && only->dtype == x->dtype) return only;
    }
    for (int64_t i = 0; i < state->waiting.count; i++) {
        const Share *share = &state->waiting.items[i];
        Tensor *place = claim(s, x, share->first_col, share->value->cols);
        if (place) {
            combine_into(s, place, share->value, NULL);
        } else {
            clear_unclaimed(s, x);
            place = columns(s, state->sum, share->first_col, share->value->cols);
            combine_into(s, place, place, share->value);
        }
    }
    state->waiting.count = 0;
    clear_unclaimed(s, x);
    return state->sum;
}

Tensor *node_forward_tensor(const Node *node, const void *field) {
    const ptrdiff_t offset = (const char *)field - (const char *)node->operands;
    return node_tensor(node->forward, (const char *)node->forward->operands + offset);
}

void node_give_gradient(Node *node, Field field, Tensor *x) {
    const Access access = x && x->base->storage == STORAGE_PARAM ? ACCESS_UPDATE : ACCESS_WRITE;
    node_bind(node, field, access, gradient_share(node->scope, x));
}

static bool gradient_reaches(const Node *node) {
    for (int64_t i = 0; i < node->bindings.count; i++) {
        const Binding *binding = &node->bindings.items[i];
        if (binding->access == ACCESS_WRITE && binding->tensor->base->gradient) return true;
    }
    return false;
}

void graph_finish(Graph *graph) {
    graph->forward_nodes = graph->nodes.count;
    for (int64_t i = graph->forward_nodes - 1; i >= 0; i--) {
        const Node *node = graph->nodes.items[i];
        if (!node->op->adjoint || !gradient_reaches(node)) continue;
        Scope *s = scope_root(graph);
        s->prefix = node->scope->prefix;
        node->op->adjoint(s, node);
        add_postponed_nodes(s, node);
    }
}
