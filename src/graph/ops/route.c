#include "graph/ops/route.h"

#include "graph/adjoint.h"
#include "graph/ops/collective.h"
#include "graph/ops/combine.h"
#include "graph/ops/sequence.h"

/* Tallies and pulls have a line for each row of the whole batch, but a rank's tokens may begin and end inside rows.
 * The kernels therefore take them in stretches: whole rows, or a piece of one. */
typedef struct Stretch {
    int64_t first, tokens; /* among the rank's */
    int64_t first_row, rows;
} Stretch;

/* The stretch from the rank's token `first` on. Its `tokens` start at `offset` in the whole batch. */
static Stretch stretch_at(int64_t first, int64_t tokens, int64_t offset, int64_t row_tokens) {
    const int64_t left = tokens - first, row = (offset + first) / row_tokens, place = (offset + first) % row_tokens;
    if (place == 0 && left >= row_tokens) return (Stretch){first, left - left % row_tokens, row, left / row_tokens};
    return (Stretch){first, min_i64(left, row_tokens - place), row, 1};
}

typedef struct PlacedTally {
    RouterTally tally;
    int64_t offset;
} PlacedTally;

static void tally_run(Launch *launch, const void *operands) {
    const PlacedTally *placed = operands;
    const RouterTally *t = &placed->tally;
    const Sequence sequence = sequence_start(launch);
    if (t->logits.rows < t->tally.rows * t->row_tokens) clear_in_turn(&sequence, t->tally);
    for (int64_t first = 0; first < t->logits.rows;) {
        const Stretch at = stretch_at(first, t->logits.rows, placed->offset, t->row_tokens);
        RouterTally part = *t;
        part.row_tokens = at.tokens / at.rows;
        part.logits = matrix_rows(t->logits, first, at.tokens);
        part.is_real += first;
        part.tally = matrix_rows(t->tally, at.first_row, at.rows);
        LAUNCH_IN_TURN(&sequence, router_tally, &part);
        first += at.tokens;
    }
}

static void balance_run(Launch *launch, const void *operands) {
    launch->device->kernels->balance(launch, operands);
}

static const Op op_tally = {.name = "router_tally", .run = tally_run};
static const Op op_balance = {.name = "balance", .run = balance_run};

static Tensor *tally(Scope *s, const Route *rule, Tensor *logits, const Batch *batch) {
    const Batch *whole = batch->whole;
    Node *node = NODE_NEW(s, &op_tally, PlacedTally, {rule->score, rule->top_k, whole->row_tokens}, batch->first);
    RouterTally *t = node->operands;
    reads(node, t->logits, logits);
    reads(node, t->is_real, batch->is_real);
    const int64_t rows = ceil_div(whole->shape.tokens, whole->row_tokens);
    Tensor *sums = writes(node, t->tally, new_array(s, rows, 2 * width(logits) + TALLY_EXTRAS, DTYPE_F32));
    node_add(node);
    return sums;
}

/* Returns Balance.pull. It depends on the step's history, so it is never recomputed. */
static Tensor *balance(Scope *s, const Balance *settings, Tensor *sums, Tensor *scale, const Batch *batch) {
    const int64_t experts = (width(sums) - TALLY_EXTRAS) / 2;
    Node *node = node_new(s, &op_balance, settings, sizeof *settings);
    Balance *b = node->operands;
    reads(node, b->tally, sums);
    reads(node, b->scale, scale);
    updates(node, b->history, statistic(s, "count_history", experts + 1, DTYPE_F32, batch));
    updates(node, b->terms, statistic(s, ROUTER_TERMS_STATISTIC, ROUTER_TERMS, DTYPE_F32, batch));
    Tensor *pull = writes(node, b->pull, new_array(scope_root(s->graph), sums->rows, experts + 1, DTYPE_F32));
    node_add(node);
    return pull;
}

/* The global loss takes all data ranks' micro-batches as one, and the others only this rank's. */
static Tensor *balance_among(Scope *s, Group *data, Balance own, Tensor *sums, const Batch *batch) {
    Balance joint = {.top_k = own.top_k};
    joint.coefficients[TERM_GLOBAL_BALANCE] = own.coefficients[TERM_GLOBAL_BALANCE];
    own.coefficients[TERM_GLOBAL_BALANCE] = 0;
    Tensor *own_pull = balance(s, &own, sums, batch->auxiliary_scale, batch);
    Tensor *joint_sums = sum_over(s, data, sums), *joint_scale = sum_over(s, data, batch->auxiliary_scale);
    Tensor *joint_pull = balance(scope_child(s, JOINT_ROUTER_SCOPE), &joint, joint_sums, joint_scale, batch);
    return combine(scope_root(s->graph), own_pull, joint_pull, DTYPE_F32);
}

/* Returns the pull on the logits, or NULL if there is no loss. */
static Tensor *auxiliary_losses(Scope *s, const Route *rule, const RouterInputs *inputs, const Batch *batch) {
    bool has_loss = false;
    for (int i = 0; i < ROUTER_LOSSES; i++) has_loss |= inputs->coefficients[i] != 0;
    if (!batch->shape.training || !(has_loss || batch->shape.layer_statistics)) return NULL;

    Balance settings = {.top_k = rule->top_k};
    const float copies = (float)tensor_group(s)->size; /* each routes the same tokens, and their gradients are summed */
    for (int i = 0; i < ROUTER_LOSSES; i++) settings.coefficients[i] = inputs->coefficients[i] / copies;
    Tensor *sums = sum_over(s, batch->context, tally(s, rule, inputs->logits, batch));
    Group *data = mesh_group(s->graph->params->mesh, AXIS_DATA);
    if (data->size > 1 && settings.coefficients[TERM_GLOBAL_BALANCE] != 0) {
        return balance_among(s, data, settings, sums, batch);
    }
    Tensor *pull = balance(s, &settings, sums, batch->auxiliary_scale, batch);
    return has_loss ? pull : NULL;
}

static void route_run(Launch *launch, const void *operands) {
    launch->device->kernels->route(launch, operands);
}

typedef struct PlacedRoute {
    Route route;
    int64_t offset;
} PlacedRoute;

static void route_backward_run(Launch *launch, const void *operands) {
    const PlacedRoute *placed = operands;
    const Route *r = &placed->route;
    const Sequence sequence = sequence_start(launch);
    for (int64_t first = 0; first < r->logits.rows;) {
        const Stretch at = stretch_at(first, r->logits.rows, placed->offset, r->row_tokens);
        Route part = *r;
        part.row_tokens = at.tokens / at.rows;
        part.logits = matrix_rows(r->logits, first, at.tokens);
        part.is_real += first;
        part.chosen += first * r->top_k;
        part.d_weights += first * r->top_k;
        part.pull = matrix_rows(r->pull, at.first_row, at.rows);
        part.d_logits = matrix_rows(r->d_logits, first, at.tokens);
        LAUNCH_IN_TURN(&sequence, route_backward, &part);
        first += at.tokens;
    }
}

static const Op op_route_backward = {.name = "route_backward", .run = route_backward_run};

static void route_adjoint(Scope *s, const Node *forward) {
    Node *node = node_like(s, &op_route_backward, forward);
    Route *r = node->operands;
    reads_again(node, r->logits);
    reads_again(node, r->is_real);
    reads_again(node, r->chosen);
    reads_again(node, r->pull);
    reads_gradient(node, r->d_weights, r->weights);
    gives_gradient(node, r->d_logits, r->logits);
    node_add(node);
}

static const Op op_route = {.name = "route", .run = route_run, .adjoint = route_adjoint};

Routing route(Scope *s, const Route *rule, const RouterInputs *inputs, const Batch *batch) {
    Node *node = NODE_NEW(s, &op_route, PlacedRoute, *rule, batch->first);
    Route *r = node->operands;
    r->row_tokens = batch->whole->row_tokens;
    reads(node, r->pull, auxiliary_losses(s, rule, inputs, batch));
    reads(node, r->logits, inputs->logits);
    reads(node, r->bias, inputs->bias);
    reads(node, r->is_real, batch->is_real);
    reads(node, r->table, inputs->table);
    reads(node, r->ids, inputs->table ? batch->ids : NULL);
    reads(node, r->replayed, inputs->replayed);
    Routing routing;
    routing.chosen = writes(node, r->chosen, new_array(s, inputs->logits->rows, r->top_k, DTYPE_I32));
    routing.weights = writes(node, r->weights, new_array(s, inputs->logits->rows, r->top_k, DTYPE_F32));
    node_add(node);
    return routing;
}
