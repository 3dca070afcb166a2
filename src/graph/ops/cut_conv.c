/* The rank convolves its own tokens as if nothing came before them, which is wrong for the first `reach` = taps - 1.
 * Those are done again on the "edge": a small batch of them and of the inputs borrowed from before the cut. The edge
 * has the whole batch's borders, so nothing is borrowed from another document. */
#include "graph/ops/cut_conv.h"

#include "comm/exchange.h"
#include "graph/adjoint.h"
#include "graph/ops/sequence.h"
#include "graph/ops/short_conv.h"

typedef struct CutConv {
    ShortConv conv;
    Group *ranks;
    int64_t borrowed, mended; /* the edge's rows before the cut, and after it */
    Borders edge_borders;
    Matrix edge; /* its inputs; kept */
} CutConv;

/* How many of its last tokens a rank lends to the one `distance` places later. Only a rank with fewer tokens than the
 * reach lends beyond its neighbour. */
static int64_t lent_rows(const CutConv *c, int distance) {
    const int64_t tokens = c->conv.x.rows;
    return max_i64(0, min_i64(tokens, c->conv.width - 1 - (distance - 1) * tokens));
}

/* How many later ranks borrow from this one. */
static int borrowers(const CutConv *c) {
    return (int)min_i64(ceil_div(c->conv.width - 1, c->conv.x.rows), c->ranks->size - 1 - c->ranks->rank);
}

static Matrix last_rows(Matrix m, int64_t count) {
    return matrix_rows(m, m.rows - count, count);
}

/* The rows of `loans` that go to the rank `distance` places later, or come back from it. */
static Matrix loan_at(const CutConv *c, Matrix loans, int distance) {
    return matrix_rows(loans, (distance - 1) * c->mended, lent_rows(c, distance));
}

static Matrix take_loans(Launch *launch, const CutConv *c) {
    return scratch_matrix(launch, borrowers(c) * c->mended, c->edge.cols, c->edge.dtype);
}

static Matrix take_edge(Launch *launch, const CutConv *c) {
    return scratch_matrix(launch, c->edge.rows, c->edge.cols, c->edge.dtype);
}

/* Inputs go from `loans` to the later ranks' edges, or their gradients come back. */
static void trade(const Launch *launch, const CutConv *c, Matrix loans, Matrix edge, bool lends) {
    if (launch->measuring) return;
    Message messages[c->ranks->size];
    int count = 0;
    for (int distance = 1; distance <= borrowers(c); distance++) {
        const Matrix loan = loan_at(c, loans, distance);
        messages[count++] = (Message){lends, c->ranks->rank + distance, loan.data, dense_bytes(loan)};
    }
    int64_t end = c->borrowed;
    for (int distance = 1; end > 0; distance++) {
        end -= lent_rows(c, distance);
        const Matrix rows = matrix_rows(edge, end, lent_rows(c, distance));
        messages[count++] = (Message){!lends, c->ranks->rank - distance, rows.data, dense_bytes(rows)};
    }
    group_connect(c->ranks, LANE_KERNELS);
    exchange_messages(c->ranks, messages, count);
}

static ShortConv on_edge(const CutConv *c) {
    ShortConv edge = c->conv;
    edge.borders = c->edge_borders;
    edge.x = c->edge;
    return edge;
}

static void forward_run(Launch *launch, const void *operands) {
    const CutConv *c = operands;
    const Matrix x = c->conv.x, loans = take_loans(launch, c);
    ShortConv edge = on_edge(c);
    edge.y = take_edge(launch, c);
    const Sequence sequence = sequence_start(launch);

    for (int distance = 1; distance <= borrowers(c); distance++) {
        copy_in_turn(&sequence, loan_at(c, loans, distance), last_rows(x, lent_rows(c, distance)));
    }
    trade(launch, c, loans, edge.x, true);
    copy_in_turn(&sequence, last_rows(edge.x, c->mended), matrix_rows(x, 0, c->mended));
    LAUNCH_IN_TURN(&sequence, short_conv, &c->conv);
    LAUNCH_IN_TURN(&sequence, short_conv, &edge);
    copy_in_turn(&sequence, matrix_rows(c->conv.y, 0, c->mended), last_rows(edge.y, c->mended));
}

static void add_to(const Sequence *sequence, Matrix sum, Matrix term) {
    add_in_turn(sequence, sum, sum, term);
}

static void backward_run(Launch *launch, const void *operands) {
    const CutConv *c = operands;
    const Matrix dx = c->conv.dx, mended_dy = matrix_rows(c->conv.dy, 0, c->mended), loans = take_loans(launch, c);
    ShortConv edge = on_edge(c);
    edge.dy = take_edge(launch, c);
    edge.dx = take_edge(launch, c);
    const Sequence sequence = sequence_start(launch);

    /* The mended outputs' gradients are the edge's alone. They are put back, since others may read dy. */
    clear_in_turn(&sequence, edge.dy);
    copy_in_turn(&sequence, last_rows(edge.dy, c->mended), mended_dy);
    clear_in_turn(&sequence, mended_dy);
    LAUNCH_IN_TURN(&sequence, short_conv_backward, &c->conv);
    copy_in_turn(&sequence, mended_dy, last_rows(edge.dy, c->mended));

    LAUNCH_IN_TURN(&sequence, short_conv_backward, &edge);
    add_to(&sequence, matrix_rows(dx, 0, c->mended), last_rows(edge.dx, c->mended));
    trade(launch, c, loans, edge.dx, false);
    for (int distance = 1; distance <= borrowers(c); distance++) {
        add_to(&sequence, last_rows(dx, lent_rows(c, distance)), loan_at(c, loans, distance));
    }
}

static const Op op_backward = {.name = "short_conv_backward", .run = backward_run, .exchanges = true};

static void cut_conv_adjoint(Scope *s, const Node *forward) {
    Node *node = node_like(s, &op_backward, forward);
    CutConv *c = node->operands;
    reads_again(node, c->edge_borders);
    reads_again(node, c->edge);
    add_short_conv_backward(node);
}

static const Op op_cut_conv = {
    .name = "short_conv", .run = forward_run, .adjoint = cut_conv_adjoint, .exchanges = true};

Node *cut_conv_node(Scope *s, int64_t taps, const Tensor *x, const Batch *batch) {
    const int64_t reach = taps - 1, borrowed = min_i64(reach, batch->first), mended = min_i64(reach, x->rows);
    Node *node = NODE_NEW(s, &op_cut_conv, CutConv, {.width = (int)taps}, batch->context, borrowed, mended);
    CutConv *c = node->operands;
    const Batch *edge = batch_part(s, batch, batch->first - borrowed, borrowed + mended, (BorderForm){0});
    reads_borders(node, &c->edge_borders, edge);
    writes(node, c->edge, new_array(s, borrowed + mended, width(x), x->dtype));
    node->traffic = (Traffic){batch->context, (double)(reach * width(x)) * (double)dtype_size(x->dtype)};
    return node;
}
