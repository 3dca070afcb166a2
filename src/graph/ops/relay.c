/* For each head, a rank's tokens map the state that enters them linearly: leaving = A entering + H. H is what a scan
 * from zeros leaves. A is what a scan without values makes of the identity, and so is 0 wherever a document begins
 * among the tokens. All ranks find theirs at once. The true state then passes from rank to rank, at the price of one
 * small product each, and all scan from it. The backward pass mirrors this: d_entering = A^T d_leaving + G, where G is
 * what a backward pass from zeros gives. The first rank and the last need no summary. */
#include "graph/ops/relay.h"

#include "comm/exchange.h"
#include "graph/adjoint.h"
#include "graph/ops/scan.h"
#include "graph/ops/sequence.h"

/* The additive rule's A is a number times the identity, so the smallest head that tensor cores take finds it. */
enum { ADDITIVE_PROBE_DIM = 8 };

typedef struct Relay {
    Scan scan;
    Group *ranks;
    int64_t slots;
    Matrix entering; /* kept; [RELAY_SLOTS, a state], the same in each, since either may be the first document's */

    /* Only between two other ranks. With d the probe's size: */
    const float *identity; /* [RELAY_SLOTS, heads, d, d] */
    Matrix transitions;    /* kept; [1, heads * d * d]: A */
} Relay;

static bool has_earlier(const Relay *r) {
    return r->ranks->rank > 0;
}

static bool has_later(const Relay *r) {
    return r->ranks->rank + 1 < r->ranks->size;
}

static int probe_dim(const Scan *scan) {
    return scan->rule == SCAN_DELTA ? scan->key_dim : ADDITIVE_PROBE_DIM;
}

static Matrix slot_of(Matrix states, RelaySlot slot) {
    return matrix_rows(states, slot, 1);
}

static void pass_state(const Launch *launch, const Relay *r, bool sends, int step, Matrix state) {
    if (launch->measuring) return;
    exchange_messages(r->ranks, &(Message){sends, r->ranks->rank + step, state.data, dense_bytes(state)}, 1);
}

/* sum += A state, or A^T state, for each head. */
static void add_carried(const Sequence *sequence, const Relay *r, Matrix sum, Matrix state, bool transposed) {
    const int64_t dim = probe_dim(&r->scan), rows = r->scan.rule == SCAN_DELTA ? dim : 1;
    const int64_t cols = (int64_t)r->scan.key_dim * r->scan.value_dim / rows;
    const Matmul product = {.a = {r->transitions.data, rows, rows, dim * dim / rows, DTYPE_F32},
                            .b = matrix_dense(state.data, rows, cols, DTYPE_F32),
                            .c = matrix_dense(sum.data, rows, cols, DTYPE_F32),
                            .transpose_a = transposed,
                            .accumulate = true,
                            .further = r->scan.value_heads - 1};
    multiply(sequence, &product);
}

static void find_transitions(const Sequence *outer, const Relay *r) {
    Launch launch = outer->start;
    Scan probe = r->scan;
    probe.key_dim = probe.value_dim = probe_dim(&r->scan);
    const int64_t tokens = probe.v.rows, values = (int64_t)probe.value_heads * probe.value_dim;
    probe.v = scratch_matrix(&launch, tokens, values, probe.v.dtype);
    probe.o = scratch_matrix(&launch, tokens, values, probe.v.dtype);
    if (probe.rule == SCAN_ADDITIVE) {
        probe.key_heads = 1;
        probe.q = probe.k = matrix_columns(probe.v, 0, probe.key_dim);
    }
    const Matrix leaving = scratch_matrix(&launch, r->slots, r->transitions.cols, DTYPE_F32);
    probe.initial_state = r->identity;
    probe.final_state = leaving.data;
    probe.skip = probe.kept = NULL;
    const Sequence sequence = sequence_start(&launch);

    clear_in_turn(&sequence, probe.v);
    LAUNCH_IN_TURN(&sequence, scan, &probe);
    copy_in_turn(&sequence, r->transitions, slot_of(leaving, SLOT_LEAVING));
    note_scratch(outer, &launch);
}

static void forward_run(Launch *launch, const void *operands) {
    const Relay *r = operands;
    Scan scan = r->scan;
    const Matrix finals = scan.final_state ? matrix_dense(scan.final_state, r->slots, r->entering.cols, DTYPE_F32)
                                           : scratch_matrix(launch, r->slots, r->entering.cols, DTYPE_F32);
    const Matrix entering = slot_of(r->entering, SLOT_ENTERING), leaving = slot_of(finals, SLOT_LEAVING);
    scan.initial_state = r->entering.data;
    scan.final_state = finals.data;
    const Sequence sequence = sequence_start(launch);
    if (!launch->measuring) group_connect(r->ranks, LANE_KERNELS);

    clear_in_turn(&sequence, r->entering);
    if (r->transitions.data) {
        LAUNCH_IN_TURN(&sequence, scan, &scan);
        find_transitions(&sequence, r);
    }
    if (has_earlier(r)) pass_state(launch, r, false, -1, entering);
    if (r->transitions.data) {
        add_carried(&sequence, r, leaving, entering, false);
        pass_state(launch, r, true, 1, leaving);
    }
    copy_in_turn(&sequence, slot_of(r->entering, SLOT_LEAVING), entering);
    LAUNCH_IN_TURN(&sequence, scan, &scan);
    if (!has_earlier(r)) pass_state(launch, r, true, 1, leaving);
}

/* Leaves the entering state's gradient in its own slot of `d_initials`. It is 0 if the first document begins here. */
static void scan_backward(const Sequence *sequence, const Scan *scan, Matrix d_initials) {
    const Matrix d_entering = slot_of(d_initials, SLOT_ENTERING);
    clear_in_turn(sequence, d_initials);
    LAUNCH_IN_TURN(sequence, scan_backward, scan);
    add_in_turn(sequence, d_entering, d_entering, slot_of(d_initials, SLOT_LEAVING));
}

static void backward_run(Launch *launch, const void *operands) {
    const Relay *r = operands;
    const Matrix d_initials = scratch_matrix(launch, RELAY_SLOTS, r->entering.cols, DTYPE_F32);
    const Matrix d_finals = scratch_matrix(launch, r->slots, r->entering.cols, DTYPE_F32);
    const Matrix d_entering = slot_of(d_initials, SLOT_ENTERING), d_leaving = slot_of(d_finals, SLOT_LEAVING);
    Scan scan = r->scan;
    scan.initial_state = r->entering.data;
    scan.d_initial_state = d_initials.data;
    scan.d_final_state = d_finals.data;
    const Sequence sequence = sequence_start(launch);

    clear_in_turn(&sequence, d_finals);
    if (r->transitions.data) {
        Scan from_zeros = scan;
        from_zeros.d_skip = NULL; /* the only gradient that is added to */
        scan_backward(&sequence, &from_zeros, d_initials);
    }
    if (has_later(r)) pass_state(launch, r, false, 1, d_leaving);
    if (r->transitions.data) {
        add_carried(&sequence, r, d_entering, d_leaving, true);
        pass_state(launch, r, true, -1, d_entering);
    }
    scan_backward(&sequence, &scan, d_initials);
    if (!has_later(r)) pass_state(launch, r, true, -1, d_entering);
}

static const Op op_backward = {.name = "scan_backward", .run = backward_run, .exchanges = true};

static void relay_adjoint(Scope *s, const Node *forward) {
    Node *node = node_like(s, &op_backward, forward);
    Relay *r = node->operands;
    reads_again(node, r->entering);
    reads_again(node, r->transitions);
    add_scan_backward(node);
}

static const Op op_relay = {.name = "scan", .run = forward_run, .adjoint = relay_adjoint, .exchanges = true};

static void fill_identities(const Buffer *buffer, void *host) {
    const size_t dim = *(const size_t *)buffer->context;
    float *values = host;
    for (size_t i = 0; i < buffer->bytes / sizeof *values; i++) values[i] = i / dim % dim == i % dim ? 1 : 0;
}

static Tensor *identities(Scope *s, int64_t count, int64_t dim) {
    const char *name = arena_printf(s->graph->arena, "identities of %lld", (long long)dim);
    Tensor *x = buffer_tensor(scope_root(s->graph), name, count * dim, dim, DTYPE_F32);
    if (x->buffer->fill) return x;
    x->buffer->fill = fill_identities;
    x->buffer->context = arena_copy(s->graph->buffers->arena, &(size_t){(size_t)dim}, sizeof(size_t));
    return x;
}

Node *relay_node(Scope *s, const Scan *settings, const Batch *batch) {
    const int64_t heads = settings->value_heads, dim = probe_dim(settings);
    const int64_t state = heads * settings->key_dim * settings->value_dim;
    Node *node = NODE_NEW(s, &op_relay, Relay, *settings, batch->context, RELAY_SLOTS + batch->shape.slots);
    Relay *r = node->operands;
    writes(node, r->entering, new_array(s, RELAY_SLOTS, state, DTYPE_F32));
    if (has_earlier(r) && has_later(r)) {
        reads(node, r->identity, identities(s, RELAY_SLOTS * heads, dim));
        writes(node, r->transitions, new_array(s, 1, heads * dim * dim, DTYPE_F32));
    }
    node->traffic = (Traffic){batch->context, (double)state * sizeof(float)};
    return node;
}
