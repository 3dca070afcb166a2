/* Softmax attention, over a packed batch and over the caches. */
#include <math.h>

#include "kernels/harness.h"

typedef struct AttentionCase {
    Case base;
    int heads, kv_heads, key_dim, value_dim;
    int window;
    bool sinks, max_logit;
    float dropout;
    float query_spread; /* which is that of the logits; 0: 1.5 */
    bool forward_only;
    int64_t capacity; /* of the caches */
} AttentionCase;

/* clang-format off */
static const AttentionCase batch_cases[] = {
    /* Lengths and borders. */
    {{"64, one token", .lengths = {1}}, 1, 1, 64, 64},
    {{"64, one tile", LAYOUT_DENSE, .lengths = {64}}, 1, 1, 64, 64},
    {{"64, lengths round 64", .lengths = {63, 64, 65, 1}}, 1, 1, 64, 64},
    {{"32, lengths round 128", .lengths = {127, 128, 129}}, 1, 1, 32, 32},
    {{"128, lengths round 128", .lengths = {129, 127}}, 1, 1, 128, 128},
    {{"64, five tiles", .lengths = {270}}, 1, 1, 64, 64},
    {{"16, 300 documents of one token", .lengths = {1}, .repeat = 300, .longest = 300}, 1, 1, 16, 16},
    {{"64, 120 tiny documents", .lengths = {1, 1, 3}, .repeat = 40}, 1, 1, 64, 64},
    {{"128, tiny documents among longer", .lengths = {1, 1, 66, 1, 2, 65}, .longest = 4096}, 1, 1, 128, 128},

    /* Head sizes and groups. */
    {{"8, grouped", .lengths = {70, 1, 29}}, 4, 2, 8, 8},
    {{"16, one KV head", .lengths = {70, 1, 29}}, 3, 1, 16, 16},
    {{"24", LAYOUT_DENSE, .lengths = {70, 29}}, 2, 2, 24, 24},
    {{"24x16", .lengths = {70, 29}}, 2, 2, 24, 16},
    {{"7x13, odd sizes", LAYOUT_DENSE, .lengths = {70, 9}}, 3, 3, 7, 13},
    {{"64, grouped", .lengths = {80, 21}}, 6, 2, 64, 64},
    {{"80", .lengths = {70, 9}}, 2, 1, 80, 80},
    {{"96", .lengths = {135, 9}}, 2, 1, 96, 96},
    {{"128, grouped", LAYOUT_DENSE, .lengths = {135, 21}}, 4, 2, 128, 128},
    {{"192x128", .lengths = {135, 21}}, 2, 2, 192, 128},
    {{"256, grouped", .lengths = {135, 21}}, 2, 1, 256, 256},
    {{"256, steps that need no mask", .lengths = {330}}, 2, 1, 256, 256},
    {{"192x128, steps that need no mask", .lengths = {330}}, 1, 1, 192, 128},
    {{"96, steps that need no mask, between a window's edges", .lengths = {460}}, 2, 1, 96, 96, .window = 300},
    {{"576x512", .lengths = {70}}, 2, 1, 576, 512},
    {{"320", .lengths = {40}}, 1, 1, 320, 320},

    /* Options. */
    {{"64, a window of 1", .lengths = {70, 5}}, 1, 1, 64, 64, .window = 1},
    {{"16, a window of 5", .lengths = {70, 3, 29}}, 2, 1, 16, 16, .window = 5},
    {{"64, a window of 64", .lengths = {200}}, 1, 1, 64, 64, .window = 64},
    {{"128, a window of 66", .lengths = {9, 200}}, 1, 1, 128, 128, .window = 66},
    {{"32, a window of 129", .lengths = {330}}, 1, 1, 32, 32, .window = 129},
    {{"32, a window longer than the documents", .lengths = {70, 5}}, 1, 1, 32, 32, .window = 1000},
    {{"64, sinks", .lengths = {70, 1, 9}}, 4, 2, 64, 64, .sinks = true},
    {{"24, sinks and a window", .lengths = {100, 9}}, 4, 1, 24, 24, .window = 20, .sinks = true},
    {{"32, frozen sinks", .frozen = true, .lengths = {70}}, 2, 1, 32, 32, .sinks = true},
    {{"64, dropout", .lengths = {21, 135}}, 2, 1, 64, 64, .dropout = 0.2F},
    {{"128, dropout", .lengths = {21, 70}}, 2, 1, 128, 128, .dropout = 0.1F},
    {{"24, dropout, sinks and a window", .lengths = {9, 100}}, 4, 2, 24, 24, 20, .sinks = true, .dropout = 0.5F},
    {{"64, max_logit", .lengths = {70, 30}}, 4, 2, 64, 64, .max_logit = true},
    {{"24, max_logit, sinks and a window", .lengths = {70, 30}}, 4, 2, 24, 24, 3, .sinks = true, .max_logit = true},
    {{"256, max_logit, sinks and a window", .lengths = {9, 200}}, 2, 1, 256, 256, 70, .sinks = true, .max_logit = true},
    {{"192x128, a window of 3", .lengths = {200, 1, 9}}, 1, 1, 192, 128, .window = 3},
    {{"128, references that move in later steps", .lengths = {300}}, 1, 1, 128, 128, .query_spread = 32,
     .forward_only = true},
    {{"64, logits whose exponentials overflow", .lengths = {135}}, 2, 1, 64, 64, .sinks = true, .query_spread = 32,
     .forward_only = true},

    /* No bit depends on a later token or on another document. */
    {{"64, rewritten from token 20", .lengths = {40}, .rewrite = {20, 40}}, 2, 1, 64, 64},
    {{"128, rewritten in a third tile", .lengths = {9, 160, 9}, .rewrite = {150, 169}}, 1, 1, 128, 128,
     .query_spread = 3},
    {{"256, middle document rewritten", .lengths = {45, 70, 13}, .rewrite = {45, 115}}, 2, 1, 256, 256},
    {{"64, first document rewritten", .lengths = {45, 70, 13}, .rewrite = {0, 45}}, 2, 1, 64, 64},
    {{"24, middle document rewritten", .lengths = {45, 70, 13}, .rewrite = {45, 115}}, 2, 1, 24, 24},

    /* Alignment and offsets. */
    {{"64, misaligned", LAYOUT_MISALIGNED, .lengths = {70, 9}}, 4, 2, 64, 64, .sinks = true},
    {{"192x128, misaligned", LAYOUT_MISALIGNED, .lengths = {70}}, 1, 1, 192, 128},
    {{"64, each operand misaligned", LAYOUT_EACH_MISALIGNED, .lengths = {20}}, 2, 1, 64, 64},
    {{"64, offsets past 2^31", LAYOUT_HUGE, .lengths = {110}, .repeat = 10}, 2, 1, 64, 64},
    {{"128, offsets past 2^31", LAYOUT_HUGE, .large = true, .lengths = {110}, .repeat = 10}, 2, 1, 128, 128},

    /* Enough blocks to fill a GPU, and long sums. */
    {{"128, 32 heads on 2", .large = true, .lengths = {300, 66, 1, 145}}, 32, 2, 128, 128},
    {{"256, 8 heads on 2", .large = true, .lengths = {520, 66, 1, 257}}, 8, 2, 256, 256},
    {{"192x128, 16 heads", .large = true, .lengths = {400, 66, 1, 257}}, 16, 16, 192, 128},
    {{"256, keys enough for each job to take all its heads", .large = true, .lengths = {200}, .repeat = 40}, 4, 2,
     256, 256},
    {{"128, many short jobs a block", .large = true, .lengths = {1, 70, 3, 130}, .repeat = 30}, 8, 4, 128, 128},
    {{"192x128, many short jobs a block", .large = true, .lengths = {1, 70, 3, 130}, .repeat = 30}, 4, 4, 192, 128},
    {{"256, a window of 300", .large = true, .lengths = {900, 1, 400}}, 4, 1, 256, 256, .window = 300},
    {{"64, 2100 tokens", .large = true, .lengths = {2100}}, 2, 2, 64, 64},
    {{"128, a window of 512", .large = true, .lengths = {1100, 600}}, 4, 4, 128, 128, .window = 512, .sinks = true},
};

static const AttentionCase cache_cases[] = {
    /* One document continues, one is fresh, one has no slot, one fills its slot, and one slot has no document. */
#define STEP .lengths = {1, 1, 1, 1}, .slot_count = 4, .slots = {2, 0, -1, 3}, .past = {64, 0, 0, 149}
    {{"64, one step", STEP}, 4, 2, 64, 64, .capacity = 150},
    {{"128, one step, 16 heads on 1", LAYOUT_DENSE, STEP}, 16, 1, 128, 128, .capacity = 150},
    {{"64, one step, two runs of heads on 1", STEP}, 20, 1, 64, 64, .capacity = 150},
    {{"256, one step", STEP}, 4, 1, 256, 256, .capacity = 150},
    {{"192x128, one step", STEP}, 2, 2, 192, 128, .capacity = 150},
    {{"8, one step, sinks and a window", STEP}, 6, 2, 8, 8, .window = 20, .sinks = true, .capacity = 150},
    {{"64, one step, misaligned", LAYOUT_MISALIGNED, STEP}, 2, 1, 64, 64, .capacity = 150},
    {{"64, one step, each operand misaligned", LAYOUT_EACH_MISALIGNED, STEP}, 2, 1, 64, 64, .capacity = 150},
#define PROMPTS .lengths = {70, 20, 5, 1}, .slot_count = 4, .slots = {2, 0, -1, 3}, .past = {61, 0, 0, 149}
    {{"64, prompts", PROMPTS}, 4, 2, 64, 64, .capacity = 150},
    {{"128, prompts, sinks and a window", PROMPTS}, 2, 1, 128, 128, .window = 33, .sinks = true, .capacity = 150},
    {{"24x16, prompts, misaligned", LAYOUT_MISALIGNED, PROMPTS}, 2, 2, 24, 16, .capacity = 150},
    {{"64, a step after 3000 tokens", .lengths = {1, 1}, .slot_count = 2, .slots = {1, 0}, .past = {3000, 2}}, 2, 1,
     64, 64, .sinks = true, .capacity = 3100},
#define DECODING .lengths = {80, 80}, .slot_count = 3, .slots = {2, 0}, .steps = 5
    {{"64, decoding", DECODING, .prompt = 61}, 2, 1, 64, 64, .capacity = 90},
    {{"256, decoding from nothing", DECODING}, 2, 1, 256, 256, .capacity = 80},
    {{"24, decoding, sinks and a window", DECODING, .prompt = 7}, 4, 2, 24, 24, 10, .sinks = true, .capacity = 90},
    {{"64, offsets past 2^31", LAYOUT_HUGE, .lengths = {137}, .repeat = 8, .slot_count = 8,
      .slots = {7, 6, 5, 4, 3, 2, 1, 0}}, 1, 1, 64, 64, .capacity = 137},
};
/* clang-format on */

static Attention declare_forward(Trial *t, const AttentionCase *c) {
    Attention a = {
        .heads = c->heads,
        .kv_heads = c->kv_heads,
        .key_dim = c->key_dim,
        .value_dim = c->value_dim,
        .scale = 1 / sqrtf((float)c->key_dim),
        .window = c->window,
        .dropout = trial_dropout(t, c->dropout),
    };
    const float query_spread = c->query_spread > 0 ? c->query_spread : 1.5F;
    a.q = INPUT(t, "q", t->tokens, (int64_t)c->heads * c->key_dim, .spread = query_spread);
    a.k = INPUT(t, "k", t->tokens, (int64_t)c->kv_heads * c->key_dim);
    a.v = INPUT(t, "v", t->tokens, (int64_t)c->kv_heads * c->value_dim);
    a.sinks = PARAMETER(t, "sinks", c->heads, .mean = 2, .absent = !c->sinks);
    a.o = OUTPUT(t, "o", t->tokens, (int64_t)c->heads * c->value_dim);
    return a;
}

/* The first head's largest logit so far stands; the others' are beaten. */
static float fill_max_logit(const Case *row, uint64_t key, int64_t r, int64_t head) {
    if (head == 0) return 9;
    return head == 1 ? -INFINITY : 0;
}

/* Few tokens are real, so that the largest logit of all is not theirs. */
static const int32_t *declare_is_real(Trial *t) {
    int32_t *is_real = ARENA_ARRAY(t->arena, int32_t, t->tokens);
    for (int64_t i = 0; i < t->tokens; i++) is_real[i] = i % 13 == 2;
    return trial_table(t, "is_real", is_real, (size_t)t->tokens * sizeof *is_real);
}

static void run_batch(Trial *t, const void *row) {
    const AttentionCase *c = row;
    Attention a = declare_forward(t, c);
    a.borders = trial_borders(t);
    a.log_sum = FLOATS(t, "log_sum", ROLE_OUTPUT, c->heads, t->tokens);
    if (c->max_logit) {
        a.max_logit = FLOATS(t, "max_logit", ROLE_UPDATED, 1, c->heads, .fill = fill_max_logit);
        a.is_real = declare_is_real(t);
    }
    LAUNCH(t, attention, &a);
    if (c->forward_only) return;

    a.d_o = UPSTREAM(t, "d_o", a.o.data);
    a.dv = GRADIENT(t, "dv", a.v.data);
    /* Where a query sees one key, dq and dk are differences of equal terms. */
    const bool vanishes = c->window == 1 || (c->base.lengths[0] == 1 && c->base.lengths[1] == 0);
    a.dq = GRADIENT(t, "dq", a.q.data, .floor_of = vanishes ? a.dv.data : NULL, .floor_share = 1);
    a.dk = GRADIENT(t, "dk", a.k.data, .floor_of = vanishes ? a.dv.data : NULL, .floor_share = 1);
    a.d_sinks = PARAMETER_GRADIENT(t, "d_sinks", a.sinks);
    LAUNCH(t, attention_backward, &a);
}

/* Without a past, a cache starts as poison: what lies beyond a document must never reach its output. */
static Matrix declare_cache(Trial *t, const AttentionCase *c, const char *name, int64_t width) {
    const int64_t rows = c->base.slot_count * c->capacity;
    if (c->base.past[0] > 0) return UPDATED(t, name, rows, width, .accuracy = ACCURATE_EXACTLY);
    return OUTPUT(t, name, rows, width, .accuracy = ACCURATE_EXACTLY, .partial = true);
}

static void run_cached(Trial *t, const void *row) {
    const AttentionCase *c = row;
    Attention whole = declare_forward(t, c);
    whole.cache_capacity = c->capacity;
    whole.key_cache = declare_cache(t, c, "key_cache", whole.k.cols);
    whole.value_cache = declare_cache(t, c, "value_cache", whole.v.cols);
    for (Piece piece = {0}; trial_next_piece(t, &piece);) {
        Attention a = whole;
        a.borders = piece.borders;
        Matrix *const by_token[] = {&a.q, &a.k, &a.v, &a.o};
        for (size_t i = 0; i < COUNT(by_token); i++) *by_token[i] = piece_rows(&piece, *by_token[i]);
        LAUNCH(t, cache_store, &a);
        if (!t->oracle && c->base.steps > 0) {
            LAUNCH(t, attention, &a); /* decoding must give what training does */
        } else {
            LAUNCH(t, cache_attention, &a);
        }
    }
}

int main(void) {
    const Suite suites[] = {
        {"attention", run_batch, ROWS(batch_cases)},
        {"cache_attention", run_cached, ROWS(cache_cases)},
    };
    return run_suites(suites, COUNT(suites));
}
