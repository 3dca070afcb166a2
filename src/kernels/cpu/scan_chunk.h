/* One chunk of one head of a scan, in a thread's workspace: what the forward and backward passes share.
 *
 * With E_ts the decay from just after token s to token t, and S the state that enters the chunk:
 *     A_ts = sum over channels of k_t k_s E_ts (s < t)      P_ts = the same of q_t k_s E_ts (s <= t)
 *     X = V - (K from_start) S - A U                        U = beta X;  the additive rule has X = V
 *     O = (Q from_start) S + P U                            S <- whole S + (K to_end)^T U
 * No decay is formed from a difference of sums: each is the exponential of a plain sum, or a product of such. So any
 * log_decay <= 0 is safe, and a huge one costs its neighbours no precision. */
#pragma once

#include "kernels/cpu/cpu.h"
#include "kernels/cpu/tile.h"

enum {
    SCAN_BLOCK = 8,         /* tokens that the substitution and a channel gate take pair by pair */
    SCAN_ROW_MULTIPLE = 16, /* a short chunk is padded to this, with tokens that change nothing */
};

typedef struct ScanChunk {
    const Scan *op;
    bool channel_gate;
    int64_t keys; /* key_dim in whole vectors */

    Chunk place;
    int64_t rows; /* padded */
    Tile q, k;    /* normalised, and q scaled */

    /* A decay is [rows, keys] under a channel gate, and else one row of `rows`. */
    Tile decay;            /* of the token itself */
    Tile from_start;       /* of the chunk's tokens up to and including this one */
    Tile to_end;           /* of those after it */
    Tile lead, trail;      /* channel gate: the same two within the token's block */
    Tile pair_decay;       /* scalar gate: E, and zeros above the diagonal */
    float *beta, *whole;   /* [rows]; [keys], the decay of the whole chunk */
    Tile a, p;             /* [rows, rows], zeros above the diagonal */
    Tile spare[2];         /* [rows, keys] */
    Tile spare_transposed; /* [keys, rows] */
} ScanChunk;

/* The value columns of one head that one task carries through one document. */
typedef struct ScanSlice {
    const Document *document;
    int64_t head;
    int64_t first, count; /* within the head */
    int64_t column;       /* of the first, in v */
    int64_t width;        /* `count` in whole vectors */
} ScanSlice;

/* How documents and heads are shared out. A column's bits do not depend on its slice. */
typedef struct ScanSlicing {
    int64_t tasks, per_head, width;
} ScanSlicing;

ScanSlicing scan_slicing(const Launch *launch, const Scan *op) PER_ISA(scan_slicing);
ScanSlice scan_slice(const Scan *op, ScanSlicing slicing, int64_t task) PER_ISA(scan_slice);

ScanChunk scan_chunk_take(TileSupply *supply, const Scan *op) PER_ISA(scan_chunk_take);
void scan_load_keys(ScanChunk *chunk, Chunk place, int64_t key_head) PER_ISA(scan_load_keys);
void scan_load_gates(ScanChunk *chunk, int64_t head) PER_ISA(scan_load_gates);

/* Fills `p`, and under the delta rule `a`. */
void scan_form_pairs(const ScanChunk *chunk) PER_ISA(scan_form_pairs);

/* y = sign * x * decay, over [rows, keys]. Returns y. */
Tile scan_decayed(const ScanChunk *chunk, Tile y, float sign, Tile x, Tile decay) PER_ISA(scan_decayed);

/* y = sign * beta * x, over [rows, width]. */
void scan_times_beta(const ScanChunk *chunk, Tile y, float sign, Tile x, int64_t width) PER_ISA(scan_times_beta);

/* Replaces x by the solution of (I + A beta) x = x, or of (I + A^T beta) x = x, and sets minus_beta_x. */
void scan_substitute(const ScanChunk *chunk, bool transposed, Tile x, Tile minus_beta_x, int64_t width)
    PER_ISA(scan_substitute);

/* state = whole * state, over [keys, width]. */
void scan_decay_state(const ScanChunk *chunk, Tile state, int64_t width) PER_ISA(scan_decay_state);

/* One token of each document. */
void scan_step(Launch *launch, const Scan *op) PER_ISA(scan_step);

static inline Vec scan_decay_at(const ScanChunk *chunk, Tile decay, int64_t t, int64_t channel) {
    return chunk->channel_gate ? vec_load(tile_row(decay, t) + channel) : vec_splat(decay.data[t]);
}

static inline int64_t scan_key_head(const Scan *op, int64_t head) {
    return head / (op->value_heads / op->key_heads);
}

/* What a head of q or k is multiplied by to normalise it. */
static inline float scan_normaliser(const Scan *op, const float *x) {
    return op->normalise_qk ? 1 / sqrtf(row_dot(x, x, op->key_dim) + SCAN_NORM_EPSILON) : 1;
}

/* One head's state in an array of [places, value_heads, key_dim, value_dim]. No data if there is none. */
static inline Tile scan_state(const Scan *op, const float *states, int64_t place, int64_t head) {
    if (!states || place < 0) return (Tile){0};
    return (Tile){(float *)states + (place * op->value_heads + head) * op->key_dim * op->value_dim, op->value_dim};
}

/* The same at the start of a document, where only one with a past has a state. */
static inline Tile scan_initial_state(const Scan *op, const float *states, const Document *document, int64_t head) {
    return scan_state(op, states, document->past > 0 ? document->slot : -1, head);
}

/* The floats of an array of the states that enter the chunks inside documents, each at start / CHUNK_TOKENS. */
static inline int64_t scan_inner_state_floats(const Scan *op) {
    return ceil_div(op->borders.tokens, CHUNK_TOKENS) * op->value_heads * op->key_dim * op->value_dim;
}

/* `kept` holds such an array and then, under the delta rule, X. */
static inline Matrix scan_kept_x(const Scan *op) {
    const int64_t width = (int64_t)op->value_heads * op->value_dim;
    return matrix_dense((float *)op->kept + scan_inner_state_floats(op), op->borders.tokens, width, DTYPE_F32);
}
