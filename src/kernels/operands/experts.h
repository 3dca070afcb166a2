/* Operands of a mixture of experts. E is the number of experts and k the number that a token takes. A "pair" is one
 * choice of one token, numbered token * k + choice. How many pairs an expert has is known only on the device.
 *
 *     logits -> route -> chosen -> sort_pairs -> experts            training also:  logits -> router_tally -> balance
 *
 * Logits, weights, tallies and their gradients are fp32 on every device. */
#pragma once

#include "kernels/operands/dense.h"

/* s = softmax(z), sigmoid(z) or sqrt(softplus(z)), for a token's logits z. Its distribution over all experts is
 * p = s for softmax, and p = s / (sum of s + SCORE_EPSILON) for the others. */
typedef enum ScoreFunction { SCORE_SOFTMAX, SCORE_SIGMOID, SCORE_SQRT_SOFTPLUS } ScoreFunction;

#define SCORE_EPSILON 1e-20F

enum { NO_EXPERT = -1 };

/* Chooses and weights each token's experts. The first of these that applies fills its row of `chosen`:
 * 1. Padding gets NO_EXPERT, and weights of 0.
 * 2. With `table`, row ids[t] of it, which may name an expert twice.
 * 3. Its row of `replayed`, unless that begins with NO_EXPERT.
 * 4. The k experts of largest value, best first. The value is z for a normalised softmax, else s + bias in fp32. With
 *    groups, only experts of the best `groups_kept` groups may be taken; a group is E / groups consecutive experts,
 *    and is worth the sum of its `group_experts` largest values. Ties go to the lower index, among groups too.
 *    Values that are not finite still give k different experts.
 * A weight is scale * s, or if normalised, scale * s / (sum of the chosen s + SCORE_EPSILON); a normalised softmax is
 * computed as a softmax over the chosen logits.
 *
 * Backward: d_logits is the gradient of the following sum over real tokens t, and 0 for padding:
 *     sum_j d_weights[t, j] weights[t, j]  +  sum_e pull[r, e] p[t, e]  +  pull[r, E] (log sum_e exp z[t, e])^2
 * where r = t / row_tokens. */
typedef struct Route {
    ScoreFunction score;
    bool normalise;
    float scale;
    int top_k;
    int groups, groups_kept, group_experts; /* groups == 0: none */
    Matrix logits;                          /* [tokens, E] */
    const float *bias;                      /* [E], optional; never with softmax */
    const int32_t *is_real;                 /* [tokens], 0 for padding */
    Matrix table;                           /* int32 [vocabulary, k], optional; its entries were checked */
    const int32_t *ids;                     /* [tokens], with `table` */
    Matrix replayed;                        /* int32 [tokens, k], optional; its entries were checked */
    int32_t *chosen;                        /* [tokens, k], kept */
    float *weights;                         /* [tokens, k] */

    const float *d_weights;
    Matrix pull; /* optional: see Balance */
    int64_t row_tokens;
    Matrix d_logits;
} Route;

/* A tally has 2 E + TALLY_EXTRAS columns: E of counts, E of probabilities, then these. */
enum { TALLY_TOKENS, TALLY_Z_LOSS, TALLY_ENTROPY, TALLY_EXTRAS };

/* Row r of `tally` holds sums over the real tokens among [r * row_tokens, (r + 1) * row_tokens), of:
 *     for each e, 1 if its logit is among the token's k largest (ties to the lower index), whatever was chosen;
 *     for each e, p[e];    1;    (log sum_e exp z[e])^2;    -sum_e p[e] log p[e], with 0 log 0 = 0.
 * `row_tokens` divides the tokens. */
typedef struct RouterTally {
    ScoreFunction score;
    int top_k;
    int64_t row_tokens;
    Matrix logits;
    const int32_t *is_real;
    Matrix tally; /* [tokens / row_tokens, 2 E + TALLY_EXTRAS] */
} RouterTally;

typedef enum RouterTerm {
    TERM_BALANCE,
    TERM_ROW_BALANCE,
    TERM_GLOBAL_BALANCE,
    TERM_Z_LOSS,
    TERM_ENTROPY, /* a statistic, not a loss: it has no coefficient */
    TERM_TOKENS,  /* what the others' sums are to be divided by */
    ROUTER_TERMS,
    ROUTER_LOSSES = TERM_ENTROPY,
} RouterTerm;

/* The auxiliary losses of one micro-batch, and what their gradients need. Let c_r, P_r and n_r be the counts,
 * probabilities and tokens of the tally's row r, and c, P and n their sums over the rows. Anything divided by a count
 * of no tokens is 0. If n > 0, first history[e] += c[e] and history[E] += 1; then g = history[e] / history[E].
 *     terms[TERM_BALANCE]        += E / (k n) * sum_e c[e] P[e]                 each is n times the loss
 *     terms[TERM_ROW_BALANCE]    += sum_r E / (k n_r) * sum_e c_r[e] P_r[e]
 *     terms[TERM_GLOBAL_BALANCE] += E / (k n) * sum_e g[e] P[e]
 *     terms[TERM_Z_LOSS], [TERM_ENTROPY], [TERM_TOKENS] += the sums of those columns
 * With a = coefficients, `pull` is the derivative of scale / n * sum_i a[i] * (what terms[i] gains):
 *     pull[r, e] = scale * E / (k n) * ((a[BALANCE] c[e] + a[GLOBAL_BALANCE] g[e]) / n + a[ROW_BALANCE] c_r[e] / n_r)
 *     pull[r, E] = scale * a[Z_LOSS] / n */
typedef struct Balance {
    int top_k;
    float coefficients[ROUTER_LOSSES];
    const float *scale; /* one value */
    Matrix tally;
    float *history; /* [E + 1] */
    float *terms;   /* [ROUTER_TERMS] */
    Matrix pull;    /* [tally.rows, E + 1] */
} Balance;

/* Sorts the pairs by expert, and those of one expert by their number. Pairs of NO_EXPERT are left out. */
typedef struct SortPairs {
    int64_t pairs;
    int experts;
    const int32_t *chosen; /* [pairs] */
    int32_t *starts;       /* [E + 1]: expert e has places [starts[e], starts[e + 1]) */
    int32_t *pair_at;      /* [pairs]: the pair at each place; -1 from starts[E] on */
    int32_t *place_of;     /* [pairs]: the place of each pair; -1 if it was left out */
    int32_t *load;         /* [E], optional: each expert's count of pairs is added to it */
} SortPairs;

/* For the pair at place i, of token t, expert e and weight w, with f = w2.cols:
 *     hidden[i] = w1[e] x[t] + b1[e]                         f columns, or if gated 2 f: [gate | up]
 *     a = Activate's function of hidden[i], as it is stored
 *     y[t] = base[t] + the sum over the token's pairs, in their order, of  w2[e] (w a) + w b2[e]
 * A GPU may round w a, and each pair's term, to the activations' type. One expert may have every pair, or none.
 * Rows of `hidden` from starts[E] on hold anything, and are never read. Either of `hidden` and `y` may be absent.
 *
 * Backward, which reads `hidden` but needs neither y nor a pair's term, and no `base`. With u = w2[e]^T dy[t]:
 *     d_weights[pair] = u . a + dy[t] . b2[e], or 0 if it was left out;      d_hidden = Activate's backward of w u
 *     d_w2[e] += dy[t] (w a)^T;   d_b2[e] += w dy[t];   d_w1[e] += d_hidden x[t]^T;   d_b1[e] += d_hidden
 *     dx[t] = the sum over the token's pairs of w1[e]^T d_hidden
 * The gradients of an expert without pairs keep their bits. With `overwrite`, d_w1 and d_w2 count as zeros beforehand
 * and are not read, so such an expert's become 0. The biases' gradients are always added to. */
typedef struct Experts {
    int experts, top_k;
    Activation function;
    bool gated;
    float clamp;
    const int32_t *starts, *pair_at, *place_of; /* from SortPairs */
    const float *weights;                       /* [tokens, k] */
    Matrix x;                                   /* [tokens, width] */
    Matrix w1, w2;                              /* [E * (f or 2 f), width], [E * width, f], expert after expert */
    const float *b1, *b2;                       /* [w1.rows], [w2.rows]; optional, together */
    Matrix base;                                /* [tokens, width], optional */
    Matrix hidden;                              /* [tokens * k, f or 2 f], kept */
    Matrix y;

    Matrix dy, dx;
    float *d_weights;
    Matrix d_w1, d_w2; /* fp32; each is absent if frozen */
    float *d_b1, *d_b2;
    bool overwrite;
} Experts;
