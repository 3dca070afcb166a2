#include "graph/ops/spread_experts.h"

#include "graph/adjoint.h"
#include "graph/ops/expert_deal.h"
#include "graph/ops/sequence.h"

/* What travels for a pair. Results and their gradients are of the first kind. */
enum { CARGO_TOKEN, CARGO_WEIGHT, CARGO_EXPERT, CARGO_KINDS };

/* The tensors that one layer's nodes share. */
typedef struct Spread {
    PairDeal *deal;
    Tensor *x, *weights;
    Tensor *token_at, *pair_at;
    Tensor *sent[CARGO_KINDS], *d_sent[CARGO_KINDS], *returned;
} Spread;

typedef struct Places {
    Spread *spread;
    const int32_t *chosen;
    int32_t *token_at, *pair_at, *expert_at;
    Matrix by_token, by_place;
    Matrix weights, weights_by_place; /* optional */
    Matrix base;                      /* optional, of a sum */
} Places;

static void plan_run(Launch *launch, const void *operands) {
    const Places *op = operands;
    if (launch->measuring) return;
    PairDeal *deal = op->spread->deal;
    Device *device = launch->device;
    deal_pairs(deal, op->chosen, op->token_at);
    const size_t bytes = (size_t)deal->places * sizeof(int32_t);
    device->upload(device, op->token_at, deal->token_at, bytes);
    device->upload(device, op->pair_at, deal->pair_at, bytes);
    device->upload(device, op->expert_at, deal->expert_at, bytes);
}

static Matrix by_pair(Matrix weights) {
    return matrix_dense(weights.data, weights.rows * weights.cols, 1, DTYPE_F32);
}

/* It also begins a backward pass, in which the counts must be this micro-batch's again. */
static void copy_run(Launch *launch, const void *operands) {
    const Places *op = operands;
    const Kernels *kernels = launch->device->kernels;
    if (!launch->measuring) deal_recall(op->spread->deal, op->token_at);
    kernels->embed(launch, &(Embed){op->token_at, op->by_token, op->by_place});
    if (op->weights.data) kernels->embed(launch, &(Embed){op->pair_at, by_pair(op->weights), op->weights_by_place});
}

/* to = base + the rows of `from` that have its number in `ids`, summed in their order. */
static void sum_rows(Launch *launch, const int32_t *ids, Matrix from, Matrix base, Matrix to) {
    const Kernels *kernels = launch->device->kernels;
    const Matrix sums = scratch_matrix(launch, to.rows, to.cols, DTYPE_F32);
    if (!launch->measuring) launch->device->clear(launch->device, sums.data, dense_bytes(sums));
    kernels->embed_backward(launch, &(Embed){ids, .dy = from, .d_table = sums});
    kernels->combine(launch, &(Combine){sums, base, to, 1});
}

static void sum_run(Launch *launch, const void *operands) {
    const Places *op = operands;
    sum_rows(launch, op->token_at, op->by_place, op->base, op->by_token);
    if (op->weights.data) sum_rows(launch, op->pair_at, op->weights_by_place, (Matrix){0}, by_pair(op->weights));
}

static void copy_adjoint(Scope *s, const Node *forward);
static void sum_adjoint(Scope *s, const Node *forward);

static const Op op_plan = {.name = "deal_pairs", .run = plan_run, .exchanges = true};
static const Op op_copy = {.name = "copy_to_pairs", .run = copy_run, .adjoint = copy_adjoint};
static const Op op_sum = {.name = "sum_dealt_pairs", .run = sum_run, .adjoint = sum_adjoint};

static Node *places_node(Scope *s, const Op *op, Spread *spread) {
    Node *node = NODE_NEW(s, op, Places, spread);
    Places *p = node->operands;
    reads(node, p->token_at, spread->token_at);
    reads(node, p->pair_at, spread->pair_at);
    return node;
}

static void copy_adjoint(Scope *s, const Node *forward) {
    Spread *spread = ((const Places *)forward->operands)->spread;
    Node *node = places_node(s, &op_sum, spread);
    Places *p = node->operands;
    reads(node, p->by_place, spread->d_sent[CARGO_TOKEN]);
    reads(node, p->weights_by_place, spread->d_sent[CARGO_WEIGHT]);
    writes(node, p->by_token, gradient_share(s, spread->x));
    writes(node, p->weights, gradient_share(s, spread->weights));
    node_add(node);
}

static void sum_adjoint(Scope *s, const Node *forward) {
    const Places *f = forward->operands;
    Spread *spread = f->spread;
    Tensor *base = node_tensor(forward, &f->base), *dy = gradient_of(s, node_tensor(forward, &f->by_token), false);
    if (base) add_gradient(s, base, dy);
    Node *node = places_node(s, &op_copy, spread);
    Places *p = node->operands;
    reads(node, p->by_token, dy);
    add_gradient(s, spread->returned, writes(node, p->by_place, new_like(s, spread->returned)));
    node_add(node);
    for (int kind = 0; kind < CARGO_EXPERT; kind++) {
        spread->d_sent[kind] = new_like(s, spread->sent[kind]);
        add_gradient(s, spread->sent[kind], spread->d_sent[kind]);
    }
}

/* One round of an all-to-all, between rows by place and the rows that the experts take. */
typedef struct Travel {
    Spread *spread;
    bool outward, in_loop;
    Matrix by_place[CARGO_KINDS], at_experts[CARGO_KINDS];
} Travel;

/* Rows that no pair has come for have no expert, and hold zeros. */
static void fill_rest(const Travel *op, Device *device, int64_t filled) {
    const PairDeal *deal = op->spread->deal;
    for (int kind = 0; kind < CARGO_KINDS; kind++) {
        const Matrix rows = op->at_experts[kind];
        const size_t bytes = (size_t)((deal->capacity - filled) * rows.stride) * dtype_size(rows.dtype);
        if (rows.data && kind == CARGO_EXPERT)
            device->upload(device, matrix_row(rows, filled), deal->no_experts, bytes);
        if (rows.data && kind != CARGO_EXPERT) device->clear(device, matrix_row(rows, filled), bytes);
    }
}

static void travel_run(Launch *launch, const void *operands) {
    const Travel *op = operands;
    if (launch->measuring) return;
    const PairDeal *deal = op->spread->deal;
    const int self = deal->group->rank;
    Message messages[2 * CARGO_KINDS * deal->group->size];
    int64_t count = 0, received = 0;
    for (int peer = 0; peer < deal->group->size; peer++) {
        const DealtRows own = deal_rows(deal, deal->round, self, peer);
        const DealtRows theirs = deal_rows(deal, deal->round, peer, self);
        received += theirs.count;
        for (int kind = 0; kind < CARGO_KINDS && op->by_place[kind].data; kind++) {
            const Matrix home = op->by_place[kind], away = op->at_experts[kind];
            const size_t row_bytes = (size_t)home.stride * dtype_size(home.dtype);
            REQUIRE(home.stride == away.stride && home.dtype == away.dtype);
            messages[count++] =
                (Message){op->outward, peer, matrix_row(home, own.at_sender), (size_t)own.count * row_bytes};
            messages[count++] =
                (Message){!op->outward, peer, matrix_row(away, theirs.at_receiver), (size_t)theirs.count * row_bytes};
        }
    }
    group_connect(deal->group, LANE_KERNELS);
    exchange_messages(deal->group, messages, count);
    if (op->outward) fill_rest(op, launch->device, received);
}

static bool loop_repeats(const void *operands) {
    return deal_next_round(((const Travel *)operands)->spread->deal);
}

static void travel_adjoint(Scope *s, const Node *forward);

static const Op op_travel = {.name = "all_to_all", .run = travel_run, .adjoint = travel_adjoint, .exchanges = true};
static const Op op_loop = {.name = "further_expert_rounds", .repeats = loop_repeats};
static const Op op_loop_end = {.name = "further_expert_rounds", .closes_loop = true};

/* Each side has `kinds` tensors. */
static void travel(Scope *s, Travel settings, Tensor *const *by_place, Tensor *const *at_experts, int kinds) {
    Node *node = node_new(s, &op_travel, &settings, sizeof settings);
    Travel *op = node->operands;
    for (int kind = 0; kind < kinds; kind++) {
        node_bind(node, FIELD(op->by_place[kind]), op->outward ? ACCESS_READ : ACCESS_WRITE, by_place[kind]);
        node_bind(node, FIELD(op->at_experts[kind]), op->outward ? ACCESS_WRITE : ACCESS_READ, at_experts[kind]);
    }
    const Group *group = op->spread->deal->group;
    if (!op->in_loop)
        node->traffic = (Traffic){group, (double)tensor_bytes(by_place[0]->base) * (1 - 1.0 / group->size)};
    node_add(node);
}

static void travel_adjoint(Scope *s, const Node *forward) {
    const Travel *f = forward->operands;
    Spread *spread = f->spread;
    const Travel mirror = {spread, !f->outward, f->in_loop};
    Tensor *at_experts = node_tensor(forward, &f->at_experts[CARGO_TOKEN]);
    if (f->outward) {
        Tensor *gradients[] = {gradient_of(s, at_experts, false),
                               gradient_of(s, node_tensor(forward, &f->at_experts[CARGO_WEIGHT]), false)};
        travel(s, mirror, spread->d_sent, gradients, COUNT(gradients));
        if (f->in_loop) node_add(NODE_NEW(s, &op_loop_end, Travel, spread));
        return;
    }
    Tensor *d_returned = gradient_of(s, spread->returned, false), *dy = new_like(s, at_experts);
    if (f->in_loop) {
        kept(s, spread->x); /* if these are computed again, then not in a loop that may have no round */
        kept(s, spread->weights);
        node_add(NODE_NEW(s, &op_loop, Travel, spread));
    }
    travel(s, mirror, &d_returned, &dy, 1);
    add_gradient(s, at_experts, dy);
}

static void add_round(Scope *s, Spread *spread, const ExpertWeights *weights, const Batch *batch, bool in_loop) {
    const int64_t rows = spread->deal->capacity;
    Tensor *arrived[CARGO_KINDS] = {new_tensor(s, rows, width(spread->x), spread->x->dtype),
                                    new_array(s, rows, 1, DTYPE_F32), new_array(s, rows, 1, DTYPE_I32)};
    arrived[CARGO_TOKEN]->needs_gradient = s->graph->differentiable; /* so that a loop's adjoint has both its ends */
    if (in_loop) node_add(NODE_NEW(s, &op_loop, Travel, spread));
    travel(s, (Travel){spread, true, in_loop}, spread->sent, arrived, CARGO_KINDS);
    Batch uncounted = *batch;
    uncounted.shape.training = false;
    const Routing routing = {.chosen = arrived[CARGO_EXPERT], .weights = arrived[CARGO_WEIGHT]};
    const int64_t first_node = s->graph->nodes.count;
    Tensor *y = routed_experts(s, arrived[CARGO_TOKEN], routing, weights, NULL, &uncounted);
    /* The count is that of a balanced router, which needs no further round. */
    const double pairs_per_token = in_loop ? 0 : (double)spread->deal->places / (double)spread->x->rows;
    for (int64_t i = first_node; i < s->graph->nodes.count; i++)
        s->graph->nodes.items[i]->flops.per_token *= pairs_per_token;
    travel(s, (Travel){spread, false, in_loop}, &spread->returned, &y, 1);
    if (in_loop) node_add(NODE_NEW(s, &op_loop_end, Travel, spread));
}

static void plan_places(Scope *s, Spread *spread, Tensor *chosen) {
    Scope *lasting = scope_root(s->graph);
    const int64_t places = spread->deal->places;
    Node *node = NODE_NEW(s, &op_plan, Places, spread);
    Places *p = node->operands;
    reads(node, p->chosen, chosen);
    spread->token_at = writes(node, p->token_at, new_array(lasting, 1, places, DTYPE_I32));
    spread->pair_at = writes(node, p->pair_at, new_array(lasting, 1, places, DTYPE_I32));
    spread->sent[CARGO_EXPERT] = writes(node, p->expert_at, new_array(lasting, places, 1, DTYPE_I32));
    node_add(node);
}

static void copy_to_places(Scope *s, Spread *spread) {
    const int64_t places = spread->deal->places;
    s = scope_fleeting(s);
    Node *node = places_node(s, &op_copy, spread);
    Places *p = node->operands;
    const Tensor *x = reads(node, p->by_token, spread->x);
    reads(node, p->weights, spread->weights);
    spread->sent[CARGO_TOKEN] = writes(node, p->by_place, new_tensor(s, places, width(x), x->dtype));
    spread->sent[CARGO_WEIGHT] = writes(node, p->weights_by_place, new_array(s, places, 1, DTYPE_F32));
    node_add(node);
}

Tensor *spread_experts(Scope *s, Tensor *x, Routing routing, const ExpertWeights *weights, Tensor *base,
                       const Batch *batch) {
    Mesh *mesh = s->graph->params->mesh;
    if (mesh->layout.expert == 1 && mesh->layout.expert_tensor == mesh->layout.tensor) {
        return routed_experts(s, x, routing, weights, base, batch);
    }
    const int experts = weights->w1->param->spec.stacked;
    Scope *lasting = scope_root(s->graph);
    Spread *spread = ARENA_NEW(s->graph->arena, Spread);
    *spread =
        (Spread){deal_new(s->graph->arena, mesh, x->rows, experts, (int)width(routing.chosen)), x, routing.weights};
    if (batch->shape.training) count_expert_load(s, routing.chosen, experts, batch);
    plan_places(s, spread, routing.chosen);
    copy_to_places(s, spread);
    spread->returned = new_like(lasting, spread->sent[CARGO_TOKEN]);
    /* The first round comes last, so that in the backward pass it is the one to overwrite the weights' gradients. */
    if (deal_may_overflow(spread->deal)) add_round(scope_transient(s, true), spread, weights, batch, true);
    add_round(s, spread, weights, batch, false);

    Node *node = places_node(s, &op_sum, spread);
    Places *p = node->operands;
    reads(node, p->by_place, spread->returned);
    reads(node, p->base, base);
    Tensor *y = writes(node, p->by_token, new_tensor(lasting, x->rows, x->cols, x->dtype));
    node_add(node);
    return y;
}
