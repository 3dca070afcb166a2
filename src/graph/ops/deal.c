#include "graph/ops/deal.h"

#include "comm/exchange.h"
#include "graph/adjoint.h"
#include "graph/ops/sequence.h"

/* The columns of the wide tensor that one rank has for all tokens, joined in order. Hands may overlap. */
typedef struct Hand {
    LIST(Extent) runs;
    int64_t width;
} Hand;

/* Spreading copies columns of `wide` into each rank's `tall`. Collecting, its adjoint, adds them up again. */
typedef struct Deal {
    Group *ranks;
    const Hand *hands; /* by rank; together they have every column */
    Matrix wide, tall;
} Deal;

/* What travels. Messages have no gaps, so a `tall` with padded rows is copied. */
typedef struct Parcels {
    Matrix tall;
    Matrix *by_rank; /* [own tokens, that rank's hand] */
} Parcels;

static Matrix tokens_of(const Deal *d, Matrix tall, int rank) {
    return matrix_rows(tall, rank * d->wide.rows, d->wide.rows);
}

static void take_parcels(Launch *launch, const Deal *d, Parcels *parcels) {
    const Matrix tall = d->tall;
    parcels->tall = tall.stride == tall.cols ? tall : scratch_matrix(launch, tall.rows, tall.cols, tall.dtype);
    for (int r = 0; r < d->ranks->size; r++) {
        parcels->by_rank[r] = r == d->ranks->rank ? tokens_of(d, parcels->tall, r)
                                                  : scratch_matrix(launch, d->wide.rows, d->hands[r].width, tall.dtype);
    }
}

static void trade(const Launch *launch, const Deal *d, const Parcels *parcels, bool spreads) {
    if (launch->measuring) return;
    const bool has_hand = d->hands[d->ranks->rank].width > 0;
    Message messages[2 * d->ranks->size];
    int count = 0;
    for (int r = 0; r < d->ranks->size; r++) {
        if (r == d->ranks->rank) continue;
        const Matrix their_columns = parcels->by_rank[r], their_tokens = tokens_of(d, parcels->tall, r);
        messages[count++] = (Message){spreads, r, their_columns.data, dense_bytes(their_columns)};
        messages[count++] = (Message){!spreads, r, their_tokens.data, has_hand ? dense_bytes(their_tokens) : 0};
    }
    group_connect(d->ranks, LANE_KERNELS);
    exchange_messages(d->ranks, messages, count);
}

static void spread_run(Launch *launch, const void *operands) {
    const Deal *d = operands;
    Matrix by_rank[d->ranks->size];
    Parcels parcels = {.by_rank = by_rank};
    take_parcels(launch, d, &parcels);
    const Sequence sequence = sequence_start(launch);

    if (d->hands[d->ranks->rank].width == 0) clear_in_turn(&sequence, parcels.tall);
    for (int r = 0; r < d->ranks->size; r++) {
        for (int64_t i = 0, column = 0; i < d->hands[r].runs.count; i++) {
            const Extent run = d->hands[r].runs.items[i];
            copy_in_turn(&sequence, matrix_columns(by_rank[r], column, run.count),
                         matrix_columns(d->wide, run.first, run.count));
            column += run.count;
        }
    }
    trade(launch, d, &parcels, true);
    if (d->tall.stride != d->tall.cols) copy_in_turn(&sequence, d->tall, parcels.tall);
}

static bool hands_overlap(const Deal *d) {
    int64_t dealt = 0;
    for (int r = 0; r < d->ranks->size; r++) dealt += d->hands[r].width;
    return dealt > d->wide.cols;
}

static void collect_run(Launch *launch, const void *operands) {
    const Deal *d = operands;
    Matrix by_rank[d->ranks->size];
    Parcels parcels = {.by_rank = by_rank};
    take_parcels(launch, d, &parcels);
    const bool adds = hands_overlap(d), rounds_last = adds && d->wide.dtype != DTYPE_F32;
    const Matrix sum = rounds_last ? scratch_matrix(launch, d->wide.rows, d->wide.cols, DTYPE_F32) : d->wide;
    const Sequence sequence = sequence_start(launch);

    if (d->tall.stride != d->tall.cols) copy_in_turn(&sequence, parcels.tall, d->tall);
    trade(launch, d, &parcels, false);
    if (adds) clear_in_turn(&sequence, sum);
    for (int r = 0; r < d->ranks->size; r++) {
        for (int64_t i = 0, column = 0; i < d->hands[r].runs.count; i++) {
            const Extent run = d->hands[r].runs.items[i];
            const Matrix place = matrix_columns(sum, run.first, run.count);
            add_in_turn(&sequence, place, matrix_columns(by_rank[r], column, run.count), adds ? place : (Matrix){0});
            column += run.count;
        }
    }
    if (rounds_last) copy_in_turn(&sequence, d->wide, sum);
}

static void deal_adjoint(Scope *s, const Node *forward);

static const Op op_spread = {.name = "spread_heads", .run = spread_run, .adjoint = deal_adjoint, .exchanges = true};
static const Op op_collect = {.name = "collect_heads", .run = collect_run, .adjoint = deal_adjoint, .exchanges = true};

static void add_deal(Scope *s, const Op *op, Deal settings, Tensor *wide, Tensor *tall) {
    Node *node = node_new(s, op, &settings, sizeof settings);
    Deal *d = node->operands;
    const bool spreads = op == &op_spread;
    node_bind(node, FIELD(d->wide), spreads ? ACCESS_READ : ACCESS_WRITE, wide);
    node_bind(node, FIELD(d->tall), spreads ? ACCESS_WRITE : ACCESS_READ, tall);
    int64_t sent = 0;
    for (int r = 0; r < d->ranks->size; r++) {
        if (r != d->ranks->rank) sent += wide->rows * d->hands[spreads ? r : d->ranks->rank].width;
    }
    node->traffic = (Traffic){d->ranks, (double)sent * (double)dtype_size(wide->dtype)};
    node_add(node);
}

static void deal_adjoint(Scope *s, const Node *forward) {
    const Deal *d = forward->operands;
    Tensor *wide = node_tensor(forward, &d->wide), *tall = node_tensor(forward, &d->tall);
    const bool spread = forward->op == &op_spread;
    if (!needs_gradient(spread ? wide : tall)) return;
    Tensor *dy = gradient_of(s, spread ? tall : wide, false), *dx = gradient_share(s, spread ? wide : tall);
    add_deal(s, spread ? &op_collect : &op_spread, *d, spread ? dx : dy, spread ? dy : dx);
}

static HeadDeal deal_to(Group *ranks, int rank, int64_t heads, int64_t groups) {
    const int64_t first = ceil_div(rank * heads, ranks->size), end = ceil_div((rank + 1) * heads, ranks->size);
    HeadDeal deal = {ranks, heads, groups, .own = {first, end - first}, .own_groups = 1, .is_spare = first == end};
    if (deal.is_spare) deal.own = (Extent){first - 1, 1};
    const int64_t members = heads / groups;
    if (deal.own.first / members != (end - 1) / members) {
        deal.own_groups = deal.own.count / greatest_common_divisor(greatest_common_divisor(first, end), members);
    }
    return deal;
}

HeadDeal deal_heads(const Batch *batch, int64_t heads, int64_t groups) {
    return deal_to(batch->context, batch->context->rank, heads, groups);
}

static void hand_add(Arena *arena, Hand *hand, Extent run) {
    Extent *last = hand->runs.count > 0 ? &hand->runs.items[hand->runs.count - 1] : NULL;
    if (last && last->first + last->count == run.first) {
        last->count += run.count;
    } else {
        LIST_PUSH(arena, hand->runs, run);
    }
    hand->width += run.count;
}

static Hand *hands_of_heads(Arena *arena, const HeadDeal *deal, int64_t size, bool with_spares) {
    Hand *hands = ARENA_ARRAY(arena, Hand, deal->ranks->size);
    for (int r = 0; r < deal->ranks->size; r++) {
        const HeadDeal theirs = deal_to(deal->ranks, r, deal->heads, deal->groups);
        if (theirs.is_spare && !with_spares) continue;
        hand_add(arena, &hands[r], (Extent){theirs.own.first * size, theirs.own.count * size});
    }
    return hands;
}

static Hand *hands_of_groups(Arena *arena, const HeadDeal *deal, int64_t size) {
    Hand *hands = ARENA_ARRAY(arena, Hand, deal->ranks->size);
    for (int r = 0; r < deal->ranks->size; r++) {
        const HeadDeal theirs = deal_to(deal->ranks, r, deal->heads, deal->groups);
        for (int64_t g = 0; g < theirs.own_groups; g++) {
            const int64_t head = theirs.own.first + g * (theirs.own.count / theirs.own_groups);
            hand_add(arena, &hands[r], (Extent){head / (deal->heads / deal->groups) * size, size});
        }
    }
    return hands;
}

static Tensor *spread(Scope *s, Group *ranks, const Hand *hands, Tensor *wide) {
    Tensor *tall = new_array(s, wide->rows * ranks->size, hands[ranks->rank].width, wide->dtype);
    add_deal(s, &op_spread, (Deal){ranks, hands}, wide, tall);
    return tall;
}

Tensor *spread_heads(Scope *s, const HeadDeal *deal, Tensor *x) {
    return spread(s, deal->ranks, hands_of_heads(s->graph->arena, deal, width(x) / deal->heads, true), x);
}

Tensor *spread_groups(Scope *s, const HeadDeal *deal, Tensor *x) {
    return spread(s, deal->ranks, hands_of_groups(s->graph->arena, deal, width(x) / deal->groups), x);
}

Tensor *collect_heads(Scope *s, const HeadDeal *deal, Tensor *x) {
    const int64_t size = width(x) / deal->own.count;
    Tensor *wide = new_tensor(s, x->rows / deal->ranks->size, deal->heads * size, x->dtype);
    add_deal(s, &op_collect, (Deal){deal->ranks, hands_of_heads(s->graph->arena, deal, size, false)}, wide, x);
    return wide;
}

Tensor *own_heads(Scope *s, const HeadDeal *deal, Tensor *x) {
    if (!x) return NULL;
    const int64_t size = width(x) / deal->heads;
    return columns(s, x, deal->own.first * size, deal->own.count * size);
}
