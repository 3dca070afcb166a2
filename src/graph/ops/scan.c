#include "graph/ops/scan.h"

#include <math.h>

#include "graph/adjoint.h"
#include "graph/ops/collective.h"
#include "graph/ops/combine.h"
#include "graph/ops/deal.h"
#include "graph/ops/relay.h"

static void gates_run(Launch *launch, const void *operands) {
    launch->device->kernels->scan_gates(launch, operands);
}

static void gates_backward_run(Launch *launch, const void *operands) {
    launch->device->kernels->scan_gates_backward(launch, operands);
}

static const Op op_gates_backward = {.name = "scan_gates_backward", .run = gates_backward_run};

static void gates_adjoint(Scope *s, const Node *forward) {
    Node *node = node_like(s, &op_gates_backward, forward);
    ScanGates *g = node->operands;
    reads_again(node, g->a_log);
    reads_again(node, g->dt_bias);
    reads_again(node, g->raw_decay);
    reads_again(node, g->raw_beta);
    reads_gradient(node, g->d_log_decay, g->log_decay);
    reads_gradient(node, g->d_beta, g->beta);
    gives_gradient(node, g->d_raw_decay, g->raw_decay);
    gives_gradient(node, g->d_raw_beta, g->raw_beta);
    gives_gradient(node, g->d_a_log, g->a_log);
    gives_gradient(node, g->d_dt_bias, g->dt_bias);
    node_add(node);
}

static const Op op_gates = {.name = "scan_gates", .run = gates_run, .adjoint = gates_adjoint};

Gates scan_gates(Scope *s, const GateInputs *inputs) {
    const int64_t tokens = inputs->raw_decay->rows, heads = width(inputs->a_log);
    Node *node = NODE_NEW(s, &op_gates, ScanGates, .heads = (int)heads, .lower_bound = inputs->lower_bound,
                          .step_min = inputs->step_min, .step_max = inputs->step_max > 0 ? inputs->step_max : INFINITY);
    ScanGates *g = node->operands;
    reads(node, g->a_log, inputs->a_log);
    reads(node, g->dt_bias, inputs->dt_bias);
    reads(node, g->raw_decay, inputs->raw_decay);
    reads(node, g->raw_beta, inputs->raw_beta);
    Gates gates;
    gates.log_decay = writes(node, g->log_decay, new_tensor(s, tokens, width(inputs->raw_decay), DTYPE_F32));
    gates.beta = writes(node, g->beta, new_tensor(s, tokens, heads, DTYPE_F32));
    node_add(node);
    return gates;
}

static void scan_run(Launch *launch, const void *operands) {
    launch->device->kernels->scan(launch, operands);
}

static void scan_backward_run(Launch *launch, const void *operands) {
    launch->device->kernels->scan_backward(launch, operands);
}

static const Op op_scan_backward = {.name = "scan_backward", .run = scan_backward_run};

void add_scan_backward(Node *node) {
    Scan *c = node->operands;
    reads_again(node, c->borders);
    reads_again(node, c->q);
    reads_again(node, c->k);
    reads_again(node, c->v);
    reads_again(node, c->log_decay);
    reads_again(node, c->beta);
    reads_again(node, c->skip);
    reads_again(node, c->kept);
    reads_gradient(node, c->d_o, c->o);
    gives_gradient(node, c->dq, c->q);
    gives_gradient(node, c->dk, c->k);
    gives_gradient(node, c->dv, c->v);
    gives_gradient(node, c->d_log_decay, c->log_decay);
    gives_gradient(node, c->d_beta, c->beta);
    gives_gradient(node, c->d_skip, c->skip);
    node_add(node);
}

static void scan_adjoint(Scope *s, const Node *forward) {
    add_scan_backward(node_like(s, &op_scan_backward, forward));
}

static const Op op_scan = {.name = "scan", .run = scan_run, .adjoint = scan_adjoint};

static void tally_run(Launch *launch, const void *operands) {
    launch->device->kernels->scan_tally(launch, operands);
}

static const Op op_tally = {.name = "scan_tally", .run = tally_run};

static const Batch *with_borders(Scope *s, const Batch *batch, BorderForm form) {
    return batch->context ? batch_part(s, batch, batch->first, batch->shape.tokens, form) : batch;
}

static void tally(Scope *s, Tensor *log_decay, Tensor *states, bool relayed, const Batch *batch) {
    Node *node = NODE_NEW(s, &op_tally, ScanTally, .state_elements = width(states));
    ScanTally *t = node->operands;
    reads_borders(node, &t->borders, with_borders(s, batch, (BorderForm){relayed, .tallied = true}));
    reads(node, t->is_real, batch->is_real);
    reads(node, t->log_decay, log_decay);
    reads(node, t->states, states);
    updates(node, t->sums, statistic(s, SCAN_STATISTIC, SCAN_SUMS * sizeof(double), DTYPE_U8, batch));
    node_add(node);
}

typedef struct Scanned {
    Tensor *o;
    Tensor *states; /* only for the layers' statistics: a row for each slot */
} Scanned;

/* On a context rank's run of tokens, states are relayed. */
static Scanned scan_tokens(Scope *s, const ScanInputs *inputs, const Batch *batch) {
    const int64_t heads = width(inputs->gates.beta), value_dim = width(inputs->v) / heads;
    const Scan settings = {.rule = inputs->rule,
                           .key_heads = (int)(width(inputs->k) / inputs->key_dim),
                           .value_heads = (int)heads,
                           .key_dim = (int)inputs->key_dim,
                           .value_dim = (int)value_dim,
                           .normalise_qk = inputs->normalise_qk,
                           .scale = inputs->scale};
    Node *node = batch->context ? relay_node(s, &settings, batch) : node_new(s, &op_scan, &settings, sizeof settings);
    Scan *c = node->operands;
    reads_borders(node, &c->borders, with_borders(s, batch, (BorderForm){.relayed = true}));
    reads(node, c->q, inputs->q);
    reads(node, c->k, inputs->k);
    reads(node, c->v, inputs->v);
    reads(node, c->log_decay, inputs->gates.log_decay);
    reads(node, c->beta, inputs->gates.beta);
    reads(node, c->skip, inputs->skip);
    Tensor *state = cache_tensor(s, "state", batch, heads * inputs->key_dim, value_dim, DTYPE_F32);
    reads(node, c->initial_state, state);
    if (batch->shape.layer_statistics) {
        const int64_t slots = batch->shape.slots + (batch->context ? RELAY_SLOTS : 0);
        state = new_array(s, slots, heads * inputs->key_dim * value_dim, DTYPE_F32);
    }
    updates(node, c->final_state, state);
    Tensor *o = writes(node, c->o, new_tensor(s, inputs->v->rows, width(inputs->v), inputs->v->dtype));
    if (s->graph->differentiable) {
        const size_t bytes = s->graph->params->device->kernels->scan_kept_bytes(c);
        writes(node, c->kept, new_array(s, 1, max_i64((int64_t)bytes, 1), DTYPE_U8));
    }
    node->flops.per_token = 8.0 * (double)(heads * value_dim * value_dim); /* Megatron's, whatever the key size */
    node_add(node);
    return (Scanned){o, batch->shape.layer_statistics ? state : NULL};
}

static Tensor *states_of_all_heads(Scope *s, const HeadDeal *deal, Tensor *own) {
    Tensor *all = new_array(s, own->rows, width(own) / deal->own.count * deal->heads, DTYPE_F32);
    combine_into(s, all, NULL, NULL);
    if (!deal->is_spare) combine_into(s, own_heads(s, deal, all), own, NULL);
    return sum_over(s, deal->ranks, all);
}

static Scanned scan_by_heads(Scope *s, const ScanInputs *inputs, const Batch *batch) {
    const HeadDeal deal = deal_heads(batch, width(inputs->gates.beta), width(inputs->k) / inputs->key_dim);
    ScanInputs own = *inputs;
    own.skip = own_heads(s, &deal, inputs->skip);
    own.q = spread_groups(s, &deal, inputs->q);
    own.k = spread_groups(s, &deal, inputs->k);
    own.v = spread_heads(s, &deal, inputs->v);
    own.gates.log_decay = spread_heads(s, &deal, inputs->gates.log_decay);
    own.gates.beta = spread_heads(s, &deal, inputs->gates.beta);
    const Scanned done = scan_tokens(s, &own, batch->whole);
    Tensor *o = collect_heads(s, &deal, done.o);
    return (Scanned){o, done.states ? states_of_all_heads(s, &deal, done.states) : NULL};
}

Tensor *scan(Scope *s, const ScanInputs *inputs, const Batch *batch) {
    const bool by_heads = batch->context && batch->context->mesh->layout.headwise;
    const Scanned done = (by_heads ? scan_by_heads : scan_tokens)(s, inputs, batch);
    if (done.states) tally(s, inputs->gates.log_decay, done.states, !by_heads, batch);
    return done.o;
}
