/* The host's side of expert parallelism: which of a rank's pairs (see Experts) go to which rank, and in which round.
 * A rank receives the others' pairs end to end, a fixed number in each round, so that a lopsided router costs time
 * and never memory. */
#pragma once

#include "comm/exchange.h"
#include "graph/params.h"

/* A micro-batch's counts, by the address of its places on the device, which no other in flight shares. */
typedef struct DealtCounts {
    const void *key;
    int32_t *counts; /* [sender, receiver] */
} DealtCounts;

typedef struct PairDeal {
    Arena *arena;
    Group *group; /* the ranks that have all experts among them */
    int cutters;  /* neighbours in it that share each expert, and so all get its pairs */
    int experts, top_k;
    Extent tokens;    /* that this rank sends, of those that all tensor ranks have */
    int64_t places;   /* the most pairs that it sends */
    int64_t capacity; /* the pairs that it receives in a round */

    int32_t *chosen, *no_experts;
    int32_t *token_at, *pair_at, *expert_at; /* [places], by receiver; -1 past the last */
    LIST(DealtCounts) known;
    const int32_t *counts; /* of the micro-batch in hand */
    int64_t round;         /* of those after the first; 0 outside them */
} PairDeal;

PairDeal *deal_new(Arena *arena, Mesh *mesh, int64_t tokens, int experts, int top_k);

/* Whether one round may not be enough. */
bool deal_may_overflow(const PairDeal *deal);

/* Reads `chosen` from the device, fills the places, and learns every rank's counts. */
void deal_pairs(PairDeal *deal, const int32_t *chosen, const void *key);
void deal_recall(PairDeal *deal, const void *key);

/* Moves on to the next round after the first, if any rank needs one. */
bool deal_next_round(PairDeal *deal);

/* The rows that travel between a rank's places and a peer's experts in a round, at each end. */
typedef struct DealtRows {
    int64_t count, at_sender, at_receiver;
} DealtRows;

DealtRows deal_rows(const PairDeal *deal, int64_t round, int sender, int receiver);
