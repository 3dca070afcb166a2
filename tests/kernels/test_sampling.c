/* Drawing tokens, and copying the slots of a cache. */
#include "kernels/harness.h"

enum { DRAWS_PER_ROW = 5, SLOTS = 6 };

typedef struct DrawCase {
    Case base;
    int32_t words;
    float scale, top_p; /* a top_p of 0 means 1 */
    int32_t top_k;
    float spread; /* 0: 4 */
    bool tempered, ties, masked;
} DrawCase;

static const DrawCase draw_cases[] = {
    {{"plain", LAYOUT_DENSE, .lengths = {9}}, 256, 1},
    {{"one word", .lengths = {2}}, 1, 1},
    {{"greedy", .lengths = {9}}, 3001, 0},
    {{"greedy takes the lowest id of a tie", .lengths = {9}}, 3001, 0, .spread = 0.05F, .ties = true},
    {{"a temperature, reported at 1", .lengths = {9}}, 1500, 1 / 0.7F},
    {{"a temperature, reported with it", .lengths = {9}}, 1500, 1 / 0.7F, .tempered = true},
    {{"a temperature so low that it is greedy", .lengths = {9}}, 700, 3e38F},
    {{"top-k", .lengths = {9}}, 5000, 0.2F, .top_k = 7},
    {{"top-k of one", .lengths = {9}}, 5000, 0.2F, .top_k = 1},
    {{"top-k above the vocabulary", .lengths = {9}}, 40, 0.2F, .top_k = 41},
    {{"top-k keeps a tie whole", .lengths = {9}}, 600, 1, .top_k = 3, .spread = 0.1F, .ties = true},
    {{"top-p", .lengths = {9}}, 5000, 1, 0.8F},
    {{"top-p of a flat distribution", .lengths = {9}}, 1100, 1, 0.5F, .spread = 0.1F},
    {{"top-p counts within top-k", .lengths = {9}}, 5000, 0.1F, 0.6F, 20},
    {{"top-k among logits of minus infinity", .lengths = {9}}, 1300, 0.1F, .top_k = 50, .masked = true},
    {{"248320 words", LAYOUT_DENSE, .lengths = {2}}, 248320, 1, 0.9F},
    {{"more words than segments of the least length hold", .large = true, .lengths = {2}}, 1100000, 1},
    {{"each operand misaligned", LAYOUT_EACH_MISALIGNED, .lengths = {3}}, 256, 1},
};

static float mostly_impossible(const Case *row, uint64_t key, int64_t r, int64_t c) {
    return c % 97 == 96 ? random_normal(key, (uint64_t)(r * 10000 + c)) : -INFINITY;
}

static void run_draws(Trial *t, const void *row) {
    const DrawCase *c = row;
    DrawTokens op = {.count = t->tokens * DRAWS_PER_ROW + 1};
    Draw *draws = ARENA_ARRAY(t->arena, Draw, op.count);
    for (int64_t i = 0; i < op.count; i++) {
        draws[i] = (Draw){random_uniform(7, (uint64_t)i),
                          i == 1 ? -1 : (int32_t)(i % t->tokens),
                          c->top_k,
                          c->top_p > 0 ? c->top_p : 1,
                          c->scale,
                          c->tempered ? c->scale : 1};
    }
    op.draws = trial_table(t, "draws", draws, (size_t)op.count * sizeof *draws);
    op.logits = INPUT(t, "logits", t->tokens, c->words, STORED_FP32, .spread = c->spread > 0 ? c->spread : 4,
                      .on_grid = c->ties, .fill = c->masked ? mostly_impossible : NULL);
    op.tokens = INTEGERS(t, "tokens", ROLE_OUTPUT, op.count, 1);
    op.logprobs = FLOATS(t, "logprobs", ROLE_OUTPUT, op.count, 1, .accuracy = ACCURATE_TO_FP32);
    LAUNCH(t, draw_tokens, &op);
}

typedef struct CopyCase {
    Case base;
    int64_t floats;
    int32_t sources[SLOTS];
} CopyCase;

static const CopyCase copy_cases[] = {
    {{"two groups", .lengths = {1}}, 64, {-1, 0, 3, -1, 0, 3}},
    {{"slots of an odd size", .lengths = {1}}, 7, {5, 5, -1, 5, -1, -1}},
    {{"slots that take a block several rounds", .lengths = {1}}, 40000, {-1, -1, 1, -1, -1, -1}},
};

static void run_copies(Trial *t, const void *row) {
    const CopyCase *c = row;
    CopySlots op = {.slots = SLOTS, .slot_bytes = c->floats * (int64_t)sizeof(float)};
    op.sources = trial_table(t, "sources", c->sources, sizeof c->sources);
    op.cache = FLOATS(t, "cache", ROLE_UPDATED, SLOTS, c->floats, .accuracy = ACCURATE_EXACTLY);
    LAUNCH(t, copy_slots, &op);
}

int main(void) {
    const Suite suites[] = {
        {"draw_tokens", run_draws, ROWS(draw_cases), .fp32_only = true},
        {"copy_slots", run_copies, ROWS(copy_cases), .fp32_only = true},
    };
    return run_suites(suites, COUNT(suites));
}
