/* DeepSeek-V4's attention: the compressor, the indexer's choice, and attention over a window and entries. */
#include <math.h>

#include "kernels/harness.h"

/* One document continues from the middle of an entry, one is fresh, one has no slot, and one closes an entry. */
#define STEP .lengths = {1, 1, 1, 1}, .slot_count = 4, .slots = {2, 0, -1, 3}, .past = {61, 0, 0, 95}
#define PIECES .lengths = {30, 20, 5, 2}, .slot_count = 4, .slots = {2, 0, -1, 3}, .past = {61, 0, 0, 3}
enum { CACHED_TOKENS = 96 };

/* With slots, `cached` items of each lie in a ring. */
static Series declare_series(Trial *t, int ratio, int cached, Spec rows) {
    Series series = {ratio, t->row->past[0] > 0 ? 1 : ratio};
    rows.rows = ceil_div(t->tokens, series.spacing);
    series.rows = trial_operand(t, &rows);
    if (t->row->slot_count == 0 || cached == 0) return series;
    series.cached = cached;
    series.cache =
        UPDATED(t, arena_printf(t->arena, "the cache of %s", rows.name), (int64_t)t->row->slot_count * cached,
                rows.cols, .fill = rows.fill, .accuracy = ACCURATE_EXACTLY);
    return series;
}

static void store_series(Trial *t, Borders borders, Series series) {
    if (series.cache.data) LAUNCH(t, series_store, (&(SeriesStore){borders, series}));
}

/* Integers are compared as the floats that have their bits. */
static int32_t *declare_integers(Trial *t, const char *name, int64_t rows, int64_t cols) {
    return (int32_t *)FLOATS(t, name, ROLE_OUTPUT, rows, cols, .accuracy = ACCURATE_EXACTLY);
}

typedef struct CompressCase {
    Case base;
    int ratio, windows, size;
    float spread;
} CompressCase;

/* clang-format off */
static const CompressCase compress_cases[] = {
    {{"two windows, documents that start anywhere", .lengths = {45, 3, 4, 1, 18}}, 4, 2, 16},
    {{"one window", LAYOUT_DENSE, .lengths = {45, 3, 70}}, 32, 1, 16},
    {{"no document closes an entry", .lengths = {3, 2, 3}}, 4, 2, 8},
    {{"a ratio of 1", .lengths = {5, 1, 3}}, 1, 2, 8},
    {{"odd sizes, misaligned", LAYOUT_MISALIGNED, .lengths = {20, 9}}, 3, 2, 13},
    {{"wider than a block", .lengths = {9, 4}}, 4, 2, 520},
    {{"gates whose exponentials overflow", .lengths = {21}}, 4, 2, 16, .spread = 60},
    {{"frozen", .frozen = true, .lengths = {21}}, 4, 1, 16},
    {{"one step", STEP}, 4, 2, 16},
    {{"one step, one window", STEP}, 32, 1, 16},
    {{"pieces, longer and shorter than the ring", PIECES}, 4, 2, 16},
    {{"DeepSeek-V4's", .large = true, .lengths = {700, 66, 1, 257}}, 128, 1, 512},
};
/* clang-format on */

static void run_compress(Trial *t, const void *row) {
    const CompressCase *c = row;
    const int64_t values = (int64_t)c->windows * c->size;
    Compress op = {trial_borders(t), c->windows, c->size};
    op.bias = PARAMETER(t, "bias", c->ratio * values);
    op.positions = trial_ids(t, "positions", 4 * c->ratio);
    op.x = declare_series(t, 1, c->windows * c->ratio, (Spec){"x", .cols = 2 * values, .spread = c->spread});
    op.entries = declare_series(t, c->ratio, 0, (Spec){"entries", ROLE_OUTPUT, .cols = c->size});
    op.entry_positions = declare_integers(t, "entry_positions", 1, op.entries.rows.rows);
    LAUNCH(t, compress, &op);
    store_series(t, op.borders, op.x);
    if (c->base.slot_count > 0 || c->spread > 0) return;

    op.d_entries = UPSTREAM(t, "d_entries", op.entries.rows.data);
    op.entries.rows = (Matrix){0};
    op.dx = GRADIENT(t, "dx", op.x.rows.data);
    op.d_bias = PARAMETER_GRADIENT(t, "d_bias", op.bias);
    LAUNCH(t, compress_backward, &op);
}

typedef struct SelectCase {
    Case base;
    int ratio, heads, size, count;
} SelectCase;

/* clang-format off */
static const SelectCase select_cases[] = {
    {{"documents with fewer entries, and with more", .lengths = {45, 3, 70}}, 4, 8, 16, 6},
    {{"one small head, so that most scores tie", LAYOUT_DENSE, .lengths = {90}}, 2, 1, 2, 20},
    {{"one is chosen", .lengths = {7, 30}}, 4, 3, 16, 1},
    {{"all are chosen", .lengths = {7, 30}}, 4, 3, 16, 9},
    {{"odd sizes, misaligned", LAYOUT_MISALIGNED, .lengths = {20, 31}}, 3, 11, 13, 4},
    {{"more entries than a block has threads", .lengths = {275}}, 1, 2, 8, 270},
    {{"one step", STEP}, 4, 8, 16, 6},
    {{"pieces", PIECES}, 4, 8, 16, 6},
    {{"DeepSeek-V4's, more tokens than blocks", .large = true, .lengths = {900, 66}}, 4, 64, 128, 100},
};
/* clang-format on */

/* Small integers make every score exact at any precision, ties included. */
static float fill_integer(const Case *row, uint64_t key, int64_t r, int64_t c) {
    return (float)(random_bits(random_bits(key, (uint64_t)r), (uint64_t)c) % 7) - 3;
}

static void run_select(Trial *t, const void *row) {
    const SelectCase *c = row;
    SelectEntries op = {trial_borders(t), c->count};
    op.q = INPUT(t, "q", t->tokens, (int64_t)c->heads * c->size, .fill = fill_integer);
    op.weights = INPUT(t, "weights", t->tokens, c->heads, .fill = fill_integer);
    op.keys =
        declare_series(t, c->ratio, CACHED_TOKENS / c->ratio, (Spec){"keys", .cols = c->size, .fill = fill_integer});
    op.chosen = declare_integers(t, "chosen", t->tokens, c->count);
    LAUNCH(t, select_entries, &op);
    store_series(t, op.borders, op.keys);
}

typedef struct SparseCase {
    Case base;
    int heads, head_dim, window;
    int ratio, chosen; /* 0: no entries; all that are visible */
    float dropout;
    float query_spread; /* above 0: the forward pass alone */
} SparseCase;

/* clang-format off */
static const SparseCase sparse_cases[] = {
    {{"a window alone", .lengths = {45, 1, 9}}, 4, 16, 24},
    {{"all entries", LAYOUT_DENSE, .lengths = {45, 3, 38}}, 4, 16, 5, 8},
    {{"chosen entries", .lengths = {45, 3, 38}}, 4, 16, 5, 4, 3},
    {{"a window of 1, and rows without an entry", .lengths = {3, 3, 9, 2}}, 2, 8, 1, 4, 3},
    {{"odd sizes, misaligned", LAYOUT_MISALIGNED, .lengths = {20, 9}}, 19, 13, 6, 3, 2},
    {{"more heads than a block has teams", .lengths = {11}}, 9, 256, 3, 4},
    {{"two slices", .lengths = {9}}, 2, 520, 3, 2, 2},
    {{"dropout", .lengths = {21, 14}}, 3, 16, 6, 2, 4, .dropout = 0.3F},
    {{"frozen sinks", .frozen = true, .lengths = {21}}, 2, 16, 6, 4},
    {{"logits whose exponentials overflow", .lengths = {21}}, 2, 16, 6, 4, .query_spread = 64},
    {{"one step", STEP}, 4, 16, 24, 4, 6},
    {{"one step, all entries", STEP}, 4, 16, 24, 32},
    {{"pieces, longer and shorter than the window", PIECES}, 4, 16, 7, 4, 6},
    {{"DeepSeek-V4's", .large = true, .lengths = {170, 66, 1}}, 16, 512, 128, 4, 20},
};
/* clang-format on */

/* For each token, `count` of its visible entries at random, in order. */
static const int32_t *declare_chosen(Trial *t, const SparseCase *c) {
    int32_t *chosen = ARENA_ARRAY(t->arena, int32_t, t->tokens * c->chosen);
    int64_t token = 0;
    for (int d = 0; token < t->tokens; d++) {
        for (int place = c->base.past[d]; place < c->base.past[d] + c->base.lengths[d]; place++, token++) {
            const int visible = (place + 1) / c->ratio;
            for (int w = 0, taken = 0; w < visible; w++) {
                const double draw = random_uniform((uint64_t)token, (uint64_t)w);
                if (draw * (visible - w) < c->chosen - taken) chosen[token * c->chosen + taken++] = w;
            }
        }
    }
    return trial_table(t, "chosen", chosen, (size_t)(t->tokens * c->chosen) * sizeof *chosen);
}

static void run_sparse(Trial *t, const void *row) {
    const SparseCase *c = row;
    const int64_t queries = (int64_t)c->heads * c->head_dim;
    SparseAttention op = {trial_borders(t), c->heads, c->head_dim, c->window, 1 / sqrtf((float)c->head_dim)};
    op.sinks = PARAMETER(t, "sinks", c->heads, .mean = 1);
    op.dropout = trial_dropout(t, c->dropout);
    op.q = INPUT(t, "q", t->tokens, queries, .spread = c->query_spread);
    op.tokens = declare_series(t, 1, c->window, (Spec){"tokens", .cols = c->head_dim});
    if (c->ratio > 0) {
        op.entries = declare_series(t, c->ratio, CACHED_TOKENS / c->ratio, (Spec){"entries", .cols = c->head_dim});
    }
    op.chosen_count = c->chosen;
    op.chosen = c->chosen > 0 ? declare_chosen(t, c) : NULL;
    op.o = OUTPUT(t, "o", t->tokens, queries);
    op.log_sum = FLOATS(t, "log_sum", ROLE_OUTPUT, t->tokens, c->heads, .accuracy = ACCURATE_TO_FP32);
    LAUNCH(t, sparse_attention, &op);
    store_series(t, op.borders, op.tokens);
    store_series(t, op.borders, op.entries);
    if (c->base.slot_count > 0 || c->query_spread > 0) return;

    op.d_o = UPSTREAM(t, "d_o", op.o.data);
    op.dq = GRADIENT(t, "dq", op.q.data);
    op.d_tokens = GRADIENT(t, "d_tokens", op.tokens.rows.data);
    op.d_entries = GRADIENT(t, "d_entries", op.entries.rows.data);
    op.d_sinks = PARAMETER_GRADIENT(t, "d_sinks", op.sinks);
    LAUNCH(t, sparse_attention_backward, &op);
}

int main(void) {
    const Suite suites[] = {
        {"compress", run_compress, ROWS(compress_cases)},
        {"select_entries", run_select, ROWS(select_cases)},
        {"sparse_attention", run_sparse, ROWS(sparse_cases)},
    };
    return run_suites(suites, COUNT(suites));
}
