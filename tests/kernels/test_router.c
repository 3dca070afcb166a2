/* The router of a mixture of experts: its choice and weights, its tally, and the auxiliary losses. */
#include <math.h>

#include "kernels/harness.h"

enum { VOCABULARY = 11 };

typedef enum Logits {
    LOGITS_APART, /* a token's are so far apart that a finite difference changes no choice */
    LOGITS_TIED,  /* on a coarse grid */
    LOGITS_EQUAL,
    LOGITS_EXTREME, /* apart, between -120 and 120 */
} Logits;

typedef struct RouteCase {
    Case base;
    ScoreFunction score;
    int experts, top_k;
    bool raw; /* not normalised */
    bool bias, hashed, replayed;
    int groups, groups_kept, group_experts;
    Logits logits;
    int32_t padding;    /* tokens at the end */
    int32_t row_tokens; /* with these, there is a tally, and a pull on it */
} RouteCase;

/* clang-format off */
static const RouteCase route_cases[] = {
    {{"softmax over the chosen", .lengths = {37}}, SCORE_SOFTMAX, 8, 2},
    {{"softmax over all, one choice", .lengths = {37}}, SCORE_SOFTMAX, 8, 1, .raw = true},
    {{"softmax over all", .lengths = {21}}, SCORE_SOFTMAX, 40, 3, .raw = true, .row_tokens = 21},
    {{"sigmoid", .lengths = {37}}, SCORE_SIGMOID, 16, 4},
    {{"sigmoid, not normalised", .lengths = {37}}, SCORE_SIGMOID, 16, 1, .raw = true, .row_tokens = 37},
    {{"root of softplus", .lengths = {36}}, SCORE_SQRT_SOFTPLUS, 33, 6, .row_tokens = 12},
    {{"a bias steers but does not weigh", .kinked = true, .lengths = {50}}, SCORE_SIGMOID, 64, 6, .bias = true,
     .row_tokens = 25},
    {{"groups worth two experts", .kinked = true, .lengths = {50}}, SCORE_SIGMOID, 256, 8, .bias = true, .groups = 8,
     .groups_kept = 4, .group_experts = 2},
    {{"groups worth one expert, on logits", .lengths = {50}}, SCORE_SOFTMAX, 30, 3, .groups = 6, .groups_kept = 2,
     .group_experts = 1},
    {{"groups, softmax over all", .kinked = true, .lengths = {50}}, SCORE_SOFTMAX, 24, 6, .raw = true, .groups = 4,
     .groups_kept = 2, .group_experts = 3},
    {{"more groups than a warp has lanes", .kinked = true, .lengths = {19}}, SCORE_SQRT_SOFTPLUS, 120, 9, .bias = true,
     .groups = 40, .groups_kept = 3, .group_experts = 3},
    {{"ties go to the lower index", .kinked = true, .lengths = {40}}, SCORE_SOFTMAX, 100, 10, .logits = LOGITS_TIED,
     .row_tokens = 40},
    {{"ties among groups", .kinked = true, .lengths = {5}}, SCORE_SIGMOID, 64, 10, .groups = 8, .groups_kept = 2,
     .group_experts = 2, .logits = LOGITS_EQUAL, .row_tokens = 5},
    {{"softmax of logits that overflow exp", .kinked = true, .lengths = {20}}, SCORE_SOFTMAX, 200, 4,
     .logits = LOGITS_EXTREME, .row_tokens = 20},
    {{"softplus that underflows", .kinked = true, .lengths = {20}}, SCORE_SQRT_SOFTPLUS, 48, 4,
     .logits = LOGITS_EXTREME, .row_tokens = 20},
    {{"a table that may repeat an expert", .lengths = {40}}, SCORE_SQRT_SOFTPLUS, 6, 4, .hashed = true, .padding = 3},
    {{"a table, softmax over all", .lengths = {40}}, SCORE_SOFTMAX, 6, 4, .raw = true, .hashed = true},
    {{"a table outranks a replay", .lengths = {40}}, SCORE_SOFTMAX, 6, 3, .hashed = true, .replayed = true},
    {{"a replay with free rows", .lengths = {40}}, SCORE_SOFTMAX, 12, 3, .replayed = true, .padding = 5,
     .row_tokens = 20},
    {{"a row of padding alone", .lengths = {210}}, SCORE_SIGMOID, 8, 2, .padding = 75, .row_tokens = 70},
    {{"rows of one token", .lengths = {9}}, SCORE_SOFTMAX, 8, 2, .row_tokens = 1},
    {{"one token takes every expert", .lengths = {1}}, SCORE_SIGMOID, 5, 5, .row_tokens = 1},
    {{"one expert", .lengths = {7}}, SCORE_SIGMOID, 1, 1, .raw = true},
    {{"10 of 512", .kinked = true, .lengths = {70}}, SCORE_SOFTMAX, 512, 10, .row_tokens = 70},
    {{"40 of 2100", .kinked = true, .lengths = {6}}, SCORE_SIGMOID, 2100, 40, .row_tokens = 3},
    {{"a long row", .kinked = true, .lengths = {1500}}, SCORE_SOFTMAX, 4, 2, .row_tokens = 1500},
    {{"misaligned", LAYOUT_MISALIGNED, .lengths = {32}}, SCORE_SOFTMAX, 16, 4, .replayed = true, .row_tokens = 16},
    {{"offsets past 2^31", LAYOUT_HUGE, .kinked = true, .lengths = {1100}}, SCORE_SOFTMAX, 16, 2, .row_tokens = 550},
    {{"128K tokens", LAYOUT_DENSE, .large = true, .lengths = {131072}}, SCORE_SOFTMAX, 24, 16, .row_tokens = 65536},
};
/* clang-format on */

/* A stride that shares no factor with any number of experts here, so that stepping by it visits each once. */
static int64_t shuffled(uint64_t key, int64_t r, int64_t c, int64_t count) {
    static const int64_t primes[] = {13, 17, 19, 23, 29, 31, 37, 41};
    const uint64_t bits = random_bits(key, (uint64_t)r);
    return (c * primes[bits % COUNT(primes)] + (int64_t)(bits >> 40)) % count;
}

static float fill_logits(const Case *row, uint64_t key, int64_t r, int64_t c) {
    const RouteCase *route = (const RouteCase *)row;
    const double noise = random_uniform(key + 1, (uint64_t)(r * route->experts + c));
    const double rank = ((double)shuffled(key, r, c, route->experts) + noise / 2) / route->experts;
    switch (route->logits) {
    case LOGITS_TIED: return (float)floor(16 * noise) / 4 - 2;
    case LOGITS_EQUAL: return 0.5F;
    case LOGITS_EXTREME: return (float)(240 * rank - 120);
    default: return (float)(6 * rank - 3);
    }
}

static float fill_is_real(const Case *row, uint64_t key, int64_t r, int64_t c) {
    (void)key, (void)r;
    return c < row->lengths[0] - ((const RouteCase *)row)->padding ? 1 : 0;
}

static float fill_table(const Case *row, uint64_t key, int64_t r, int64_t c) {
    const RouteCase *route = (const RouteCase *)row;
    return (float)(random_bits(key, (uint64_t)(r * route->top_k + c)) % (uint64_t)route->experts);
}

static float fill_replayed(const Case *row, uint64_t key, int64_t r, int64_t c) {
    return (float)(r % 3 == 1 ? NO_EXPERT : shuffled(key, r, c, ((const RouteCase *)row)->experts));
}

/* The pull is the gradient that arrives at the tally. Declaring it as both lets finite differences check it. */
static Matrix tally_and_pull(Trial *t, const RouteCase *c, const Route *route) {
    const int64_t rows = t->tokens / c->row_tokens, experts = c->experts, cols = 2 * experts + TALLY_EXTRAS;
    RouterTally tally = {c->score, c->top_k, c->row_tokens, route->logits, route->is_real};
    tally.tally = OUTPUT(t, "tally", rows, cols, STORED_FP32);
    LAUNCH(t, router_tally, &tally);

    float *pull = ARENA_ARRAY(t->arena, float, rows *(experts + 1));
    float *d_tally = ARENA_ARRAY(t->arena, float, rows *cols);
    for (int64_t r = 0; r < rows; r++) {
        for (int64_t e = 0; e <= experts; e++) {
            const int64_t index = r * (experts + 1) + e;
            pull[index] = random_normal(7, (uint64_t)index) * (e < experts ? 1 : 0.01F);
            d_tally[r * cols + experts + e + (e < experts ? 0 : TALLY_Z_LOSS)] = pull[index];
        }
    }
    UPSTREAM(t, "d_tally", tally.tally.data, .values = d_tally);
    return INPUT(t, "pull", rows, experts + 1, STORED_FP32, .values = pull);
}

static void run_route(Trial *t, const void *row) {
    const RouteCase *c = row;
    Route r = {c->score, !c->raw, 2.5F, c->top_k, c->groups, c->groups_kept, c->group_experts};
    r.logits = INPUT(t, "logits", t->tokens, c->experts, STORED_FP32, .fill = fill_logits);
    r.bias = PARAMETER(t, "bias", c->experts, .spread = 0.2F, .absent = !c->bias);
    r.is_real = INTEGERS(t, "is_real", ROLE_INPUT, 1, t->tokens, .fill = fill_is_real);
    r.table = INPUT(t, "table", VOCABULARY, c->top_k, EXACT_INT32, .fill = fill_table, .absent = !c->hashed);
    if (c->hashed) r.ids = trial_ids(t, "ids", VOCABULARY);
    r.replayed = INPUT(t, "replayed", t->tokens, c->top_k, EXACT_INT32, .fill = fill_replayed, .absent = !c->replayed);
    r.chosen = INTEGERS(t, "chosen", ROLE_OUTPUT, t->tokens, c->top_k);
    r.weights = FLOATS(t, "weights", ROLE_OUTPUT, t->tokens, c->top_k);
    LAUNCH(t, route, &r);

    r.d_weights = UPSTREAM(t, "d_weights", r.weights).data;
    r.weights = NULL; /* they are not kept */
    r.row_tokens = c->row_tokens;
    if (c->row_tokens > 0) r.pull = tally_and_pull(t, c, &r);
    r.d_logits = GRADIENT(t, "d_logits", r.logits.data);
    LAUNCH(t, route_backward, &r);
}

/* The tokens are the tally's rows. */
typedef struct BalanceCase {
    Case base;
    int experts, top_k;
    int empty_rows; /* at the end */
    bool first;     /* of its step: there is no history */
} BalanceCase;

static const BalanceCase balance_cases[] = {
    {{"one row, first of the step", .lengths = {1}}, 8, 2, .first = true},
    {{"rows of different sizes", .lengths = {5}}, 33, 4},
    {{"a row of padding alone", .lengths = {3}}, 16, 2, .empty_rows = 1},
    {{"padding alone leaves the history", .lengths = {2}}, 16, 2, .empty_rows = 2},
    {{"padding alone, first of the step", .lengths = {2}}, 16, 2, .empty_rows = 2, .first = true},
    {{"more experts than a block has threads", .lengths = {2}}, 2100, 16},
    {{"more rows than a block has threads", LAYOUT_MISALIGNED, .lengths = {1100}}, 4, 1},
};

static float fill_tally(const Case *row, uint64_t key, int64_t r, int64_t c) {
    const BalanceCase *balance = (const BalanceCase *)row;
    if (r >= row->lengths[0] - balance->empty_rows) return 0;
    const double tokens = (double)(50 + 7 * (r % 9));
    const double share = tokens * random_uniform(random_bits(key, (uint64_t)r), (uint64_t)c);
    if (c < balance->experts) return (float)floor(share);
    if (c < 2 * (int64_t)balance->experts) return (float)(2 * share / balance->experts);
    return (float)(c == 2 * balance->experts + TALLY_TOKENS ? tokens : share);
}

static float fill_history(const Case *row, uint64_t key, int64_t r, int64_t c) {
    const BalanceCase *balance = (const BalanceCase *)row;
    (void)r;
    if (balance->first) return 0;
    return c == balance->experts ? 3 : (float)(random_bits(key, (uint64_t)c) % 200);
}

static void run_balance(Trial *t, const void *row) {
    const BalanceCase *c = row;
    Balance b = {c->top_k, {0.3F, 0.5F, 0.7F, 1.1F}};
    b.scale = PARAMETER(t, "scale", 1, .values = (const float[]){0.75F});
    b.tally = INPUT(t, "tally", t->tokens, 2 * c->experts + TALLY_EXTRAS, STORED_FP32, .fill = fill_tally);
    b.history =
        FLOATS(t, "history", ROLE_UPDATED, 1, c->experts + 1, .fill = fill_history, .accuracy = ACCURATE_EXACTLY);
    b.terms = FLOATS(t, "terms", ROLE_UPDATED, 1, ROUTER_TERMS, .mean = 20);
    b.pull = OUTPUT(t, "pull", t->tokens, c->experts + 1, STORED_FP32);
    LAUNCH(t, balance, &b);
}

int main(void) {
    const Suite suites[] = {
        {"route", run_route, ROWS(route_cases), .fp32_only = true},
        {"balance", run_balance, ROWS(balance_cases), .fp32_only = true},
    };
    return run_suites(suites, COUNT(suites));
}
