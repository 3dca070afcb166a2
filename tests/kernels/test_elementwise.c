/* The kernels that treat every token alone and have no norm: sums, embeddings, activations, dropout and the loss. */
#include "kernels/harness.h"

typedef enum Term { TERM_NARROW, TERM_FP32, TERM_ABSENT, TERM_IS_Y } Term;

typedef struct CombineCase {
    Case base;
    int64_t width;
    float scale;
    Term a, b, y;
} CombineCase;

static const CombineCase combine_cases[] = {
    {{"a sum", LAYOUT_DENSE, .lengths = {65}}, 128, 1},
    {{"a scaled sum of an odd width", .lengths = {63}}, 37, -0.3F},
    {{"one element", LAYOUT_DENSE, .lengths = {1}}, 1, 2},
    {{"a wide row", .lengths = {2}}, 20001, 1},
    {{"a copy", .lengths = {9}}, 64, 1, .b = TERM_ABSENT},
    {{"a copy of b", .lengths = {9}}, 64, 0.5F, .a = TERM_ABSENT},
    {{"a clear", .lengths = {9}}, 72, 1, TERM_ABSENT, TERM_ABSENT},
    {{"a cast up", .lengths = {9}}, 64, 1, TERM_NARROW, TERM_ABSENT, TERM_FP32},
    {{"a cast down", .lengths = {9}}, 64, 1, TERM_FP32, TERM_ABSENT, TERM_NARROW},
    {{"all in fp32", .lengths = {9}}, 64, 3, TERM_FP32, TERM_FP32, TERM_FP32},
    {{"a narrow a and an fp32 b", .lengths = {9}}, 64, 1, TERM_NARROW, TERM_FP32, TERM_NARROW},
    {{"into a, an fp32 stream", .lengths = {9}}, 64, 1, TERM_IS_Y, TERM_NARROW, TERM_FP32},
    {{"into b", .lengths = {9}}, 70, 2, TERM_NARROW, TERM_IS_Y, TERM_NARROW},
    {{"each operand misaligned", LAYOUT_EACH_MISALIGNED, .lengths = {9}}, 64, 1, TERM_FP32},
    {{"offsets past 2^31", LAYOUT_HUGE, .lengths = {1100}}, 64, 1},
};

static Storage storage_of(Term term) {
    return term == TERM_FP32 ? STORED_FP32 : STORED_AS_PRECISION;
}

static Matrix declare_term(Trial *t, const char *name, Term term, Matrix y) {
    if (term == TERM_IS_Y) return y;
    return INPUT(t, name, y.rows, y.cols, storage_of(term), .absent = term == TERM_ABSENT);
}

static void run_combine(Trial *t, const void *row) {
    const CombineCase *c = row;
    const Role role = c->a == TERM_IS_Y || c->b == TERM_IS_Y ? ROLE_UPDATED : ROLE_OUTPUT;
    Combine s = {.scale = c->scale};
    s.y = OPERAND(t, "y", role, t->tokens, c->width, storage_of(c->y),
                  .accuracy = c->y == TERM_FP32 ? ACCURATE_TO_FP32 : ACCURATE_TO_PRECISION);
    s.a = declare_term(t, "a", c->a, s.y);
    s.b = declare_term(t, "b", c->b, s.y);
    LAUNCH(t, combine, &s);
}

typedef struct EmbedCase {
    Case base;
    int32_t words;
    int64_t width;
    int32_t before, after; /* ids that the table lacks */
} EmbedCase;

static const EmbedCase embed_cases[] = {
    {{"one token", .lengths = {1}}, 10, 64},
    {{"ids that repeat", LAYOUT_DENSE, .lengths = {129}}, 50, 128},
    {{"one word for all", .lengths = {700}}, 1, 24},
    {{"an odd width", LAYOUT_DENSE, .lengths = {65}}, 300, 13},
    {{"wide", .lengths = {20}}, 7, 2056},
    {{"2500 tokens", .lengths = {2500}}, 900, 8},
    {{"50257 words", LAYOUT_DENSE, .lengths = {63}}, 50257, 8},
    {{"248320 words", LAYOUT_DENSE, .lengths = {63}}, 248320, 2},
    {{"each operand misaligned", LAYOUT_EACH_MISALIGNED, .lengths = {20}}, 9, 64},
    {{"offsets past 2^31, in the table too", LAYOUT_HUGE, .lengths = {1100}}, 1100, 64},
    {{"32768 tokens", LAYOUT_DENSE, .large = true, .lengths = {32768}}, 5000, 64},
    {{"a share of the vocabulary", .lengths = {300}}, 9, 24, .before = 5, .after = 11},
};

static void run_embed(Trial *t, const void *row) {
    const EmbedCase *c = row;
    Embed e = {.ids = trial_ids(t, "ids", c->before + c->words + c->after), .first_id = c->before};
    e.table = INPUT(t, "table", c->words, c->width);
    e.y = OUTPUT(t, "y", t->tokens, c->width, .accuracy = ACCURATE_EXACTLY);
    LAUNCH(t, embed, &e);
    e.dy = UPSTREAM(t, "dy", e.y.data);
    e.d_table = OPERAND(t, "d_table", ROLE_UPDATED, .storage = STORED_FP32, .is_gradient = true, .primal = e.table.data,
                        .accuracy = ACCURATE_TO_FP32);
    LAUNCH(t, embed_backward, &e);
}

typedef struct ActivateCase {
    Case base;
    Activation function;
    int64_t width, up_width;
    float clamp, spread;
} ActivateCase;

static const ActivateCase activate_cases[] = {
    {{"silu", LAYOUT_DENSE, .lengths = {65}}, ACT_SILU, 128},
    {{"sigmoid", .lengths = {9}}, ACT_SIGMOID, 72},
    {{"gelu", .lengths = {9}}, ACT_GELU, 72},
    {{"gelu by tanh", .lengths = {9}}, ACT_GELU_TANH, 72},
    {{"squared relu", .lengths = {9}}, ACT_SQUARED_RELU, 72},
    {{"swiglu", .lengths = {63}}, ACT_SILU, 256, 256},
    {{"swiglu, one wide token", .lengths = {1}}, ACT_SILU, 9000, 9000},
    {{"geglu of an odd width", LAYOUT_DENSE, .lengths = {9}}, ACT_GELU, 37, 37},
    {{"a sigmoid gate on each channel", .lengths = {9}}, ACT_SIGMOID, 64, 64},
    {{"a gate on each head of 128", .lengths = {33}}, ACT_SIGMOID, 3, 384},
    {{"a gate on each head of 12", .lengths = {33}}, ACT_SIGMOID, 8, 96},
    {{"one gate for a row", .lengths = {33}}, ACT_SIGMOID, 1, 1030},
    {{"a clamp", .lengths = {9}}, ACT_SILU, 64, 64, .clamp = 1.5F},
    {{"a clamp and a gate on each head", .lengths = {9}}, ACT_SILU, 4, 64, .clamp = 1.5F},
    {{"values at the clamp have gradients", .kinked = true, .lengths = {33}}, ACT_SILU, 64, 64, .clamp = 33.0F / 32},
    {{"silu, far out", .lengths = {9}}, ACT_SILU, 64, .spread = 60},
    {{"sigmoid, far out", .lengths = {33}}, ACT_SIGMOID, 64, .spread = 60},
    {{"gelu, far out", .lengths = {9}}, ACT_GELU, 64, .spread = 60},
    {{"gelu by tanh, far out", .lengths = {9}}, ACT_GELU_TANH, 64, .spread = 60},
    {{"each operand misaligned", LAYOUT_EACH_MISALIGNED, .lengths = {9}}, ACT_SILU, 64, 64},
    {{"offsets past 2^31", LAYOUT_HUGE, .lengths = {1100}}, ACT_SILU, 64, 64},
};

static void run_activate(Trial *t, const void *row) {
    const ActivateCase *c = row;
    Activate a = {.function = c->function, .clamp = c->clamp};
    a.x = INPUT(t, "x", t->tokens, c->width, .spread = c->spread > 0 ? c->spread : 2, .on_grid = c->clamp > 0);
    a.up = INPUT(t, "up", t->tokens, c->up_width, .spread = 2, .on_grid = c->clamp > 0, .absent = c->up_width == 0);
    a.y = OUTPUT(t, "y", t->tokens, max_i64(c->width, c->up_width));
    LAUNCH(t, activate, &a);
    a.dy = UPSTREAM(t, "dy", a.y.data);
    a.dx = GRADIENT(t, "dx", a.x.data);
    a.d_up = GRADIENT(t, "d_up", a.up.data);
    a.y_again = OUTPUT_AGAIN(t, "y again", a.y);
    LAUNCH(t, activate_backward, &a);
}

typedef struct DropoutCase {
    Case base;
    int64_t width;
    float rate;
} DropoutCase;

static const DropoutCase dropout_cases[] = {
    {{"a tenth", LAYOUT_DENSE, .lengths = {65}}, 128, 0.1F},
    {{"most, of an odd width", .lengths = {9}}, 37, 0.9F},
    {{"one wide token", .lengths = {1}}, 9000, 0.5F},
    {{"each operand misaligned", LAYOUT_EACH_MISALIGNED, .lengths = {9}}, 64, 0.5F},
    {{"offsets past 2^31", LAYOUT_HUGE, .lengths = {1100}}, 64, 0.25F},
};

static void run_dropout(Trial *t, const void *row) {
    const DropoutCase *c = row;
    Dropout forward = {.site = trial_dropout(t, c->rate)}, backward = forward;
    forward.x = INPUT(t, "x", t->tokens, c->width);
    forward.y = OUTPUT(t, "y", t->tokens, c->width);
    LAUNCH(t, dropout, &forward);
    backward.x = UPSTREAM(t, "dy", forward.y.data);
    backward.y = GRADIENT(t, "dx", forward.x.data);
    LAUNCH(t, dropout, &backward);
}

typedef enum LossUse { LOSS_TRAINS, LOSS_SCORES, LOSS_REPORTS_ENTROPY, LOSS_TRAINS_ENTROPY } LossUse;

typedef struct LossCase {
    Case base;
    int32_t words;
    LossUse use;
    float scale, mean, spread; /* 0: 1, 0 and 4, which gives the likeliest words a share that shows */
} LossCase;

static const LossCase loss_cases[] = {
    {{"cross-entropy", LAYOUT_DENSE, .lengths = {65}}, 256},
    {{"two words", .lengths = {9}}, 2},
    {{"one token", .lengths = {1}}, 1000},
    {{"scores leave the logits alone", .lengths = {9}}, 1000, LOSS_SCORES, .scale = 1.5F},
    {{"entropy without its gradient", .lengths = {9}}, 300, LOSS_REPORTS_ENTROPY},
    {{"entropy and a temperature", .lengths = {9}}, 4099, LOSS_TRAINS_ENTROPY, .scale = 1 / 0.7F},
    {{"a flat distribution", .lengths = {9}}, 512, LOSS_TRAINS_ENTROPY, .spread = 0.5F},
    {{"logits whose exponentials overflow", .lengths = {33}}, 512, LOSS_TRAINS, .spread = 50},
    {{"logits whose exponentials all underflow", .lengths = {9}}, 500, LOSS_TRAINS, .mean = -120},
    {{"50257 words", LAYOUT_DENSE, .lengths = {4}}, 50257, LOSS_TRAINS_ENTROPY},
    {{"248320 words", LAYOUT_DENSE, .lengths = {3}}, 248320},
    {{"248320 words and entropy", .large = true, .lengths = {8}}, 248320, LOSS_TRAINS_ENTROPY},
    {{"each operand misaligned", LAYOUT_EACH_MISALIGNED, .lengths = {5}}, 256, LOSS_TRAINS_ENTROPY},
    {{"offsets past 2^31", LAYOUT_HUGE, .lengths = {1100}}, 128},
};

static TokenLoss loss_operands(Trial *t, const LossCase *c) {
    TokenLoss l = {.scale = c->scale > 0 ? c->scale : 1, .labels = trial_ids(t, "labels", c->words)};
    l.logits = INPUT(t, "logits", t->tokens, c->words, .mean = c->mean, .spread = c->spread > 0 ? c->spread : 4);
    l.logprob = FLOATS(t, "logprob", ROLE_OUTPUT, t->tokens, 1, .accuracy = ACCURATE_TO_FP32);
    l.entropy =
        FLOATS(t, "entropy", ROLE_OUTPUT, t->tokens, 1, .accuracy = ACCURATE_TO_FP32, .absent = c->use == LOSS_TRAINS);
    if (c->use != LOSS_SCORES) {
        l.d_logprob = UPSTREAM(t, "d_logprob", l.logprob).data;
        l.d_entropy = UPSTREAM(t, "d_entropy", l.entropy, .absent = c->use != LOSS_TRAINS_ENTROPY).data;
        l.logits = GRADIENT(t, "d_logits", l.logits.data, .overwrites_primal = true);
    }
    return l;
}

static void run_token_loss(Trial *t, const void *row) {
    const TokenLoss l = loss_operands(t, row);
    LAUNCH(t, token_loss, &l);
}

static ShardLoss nth_shard(ShardLoss whole, int shard) {
    const int64_t words = whole.loss.logits.cols, first = words * shard / whole.shards;
    whole.loss.logits = matrix_columns(whole.loss.logits, first, words * (shard + 1) / whole.shards - first);
    whole.first_id = first;
    whole.shard = shard;
    return whole;
}

/* The expected values are those of the loss that is not split. */
static void run_shard_loss(Trial *t, const void *row) {
    ShardLoss whole = {loss_operands(t, row)};
    whole.shards = (int)min_i64(3, whole.loss.logits.cols);
    whole.summaries = trial_opaque(t, "summaries", (size_t)(whole.shards * t->tokens) * sizeof(LogitSummary));
    if (!t->oracle) {
        LAUNCH(t, token_loss, &whole.loss);
        return;
    }
    for (int i = 0; i < 2 * whole.shards; i++) {
        const ShardLoss op = nth_shard(whole, i % whole.shards);
        if (i < whole.shards) {
            LAUNCH(t, shard_summary, &op);
        } else {
            LAUNCH(t, shard_loss, &op);
        }
    }
}

int main(void) {
    const Suite suites[] = {
        {"combine", run_combine, ROWS(combine_cases)},    {"embed", run_embed, ROWS(embed_cases)},
        {"activate", run_activate, ROWS(activate_cases)}, {"dropout", run_dropout, ROWS(dropout_cases)},
        {"token_loss", run_token_loss, ROWS(loss_cases)}, {"shard_loss", run_shard_loss, ROWS(loss_cases)},
    };
    return run_suites(suites, COUNT(suites));
}
