/* The recurrences of Gated DeltaNet, KDA and Mamba-2. */
#include <math.h>

#include "kernels/harness.h"

typedef enum Mixer { GDN, KDA, KDA_BOUNDED, MAMBA } Mixer;

typedef enum Decay {
    DECAY_SLOW,      /* a chunk keeps about half of its entering state, so a fault in the carry shows */
    DECAY_MIXED,     /* from nearly 0 to -20, or to the bound */
    DECAY_STRONGEST, /* -30, or the bound */
    DECAY_NONE,      /* nearly 0 */
    DECAY_STRIPED,   /* blocks of 16 tokens at -5, between blocks that keep some 1% */
} Decay;

typedef struct ScanCase {
    Case base;
    Mixer mixer;
    int key_dim, value_dim;
    int key_heads, value_heads; /* 0: one */
    Decay decay;
    bool equal_keys;   /* nearly equal keys and beta near 1, the worst case for the triangular solve */
    bool raw_qk;       /* the delta rule without normalise_qk */
    bool other_skip;   /* a skip under the delta rule, or none in Mamba-2 */
    bool bounded;      /* log-decays from -5 up, with a scalar gate */
    bool forward_only; /* nothing is kept, and the state is updated in place */
    bool no_state_gradients;
} ScanCase;

/* clang-format off */
static const ScanCase cases[] = {
    /* Lengths and borders. */
    {{"gdn 64, one token", .lengths = {1}}, GDN, 64, 64},
    {{"gdn 64, one chunk", LAYOUT_DENSE, .lengths = {64}}, GDN, 64, 64},
    {{"gdn 64, lengths round a chunk", .lengths = {63, 64, 65, 1}}, GDN, 64, 64},
    {{"kda 64, lengths round a chunk", .lengths = {63, 64, 65, 1}}, KDA, 64, 64},
    {{"bounded kda 64, lengths round a chunk", .lengths = {63, 64, 65, 1}}, KDA_BOUNDED, 64, 64},
    {{"mamba 64, lengths round a chunk", .lengths = {63, 64, 65, 1}}, MAMBA, 64, 64},
    {{"gdn 32, lengths round two chunks", .lengths = {127, 128, 129}}, GDN, 32, 32},
    {{"kda 32, lengths round two chunks", .lengths = {127, 128, 129}}, KDA, 32, 32},
    {{"mamba 32, lengths round two chunks", .lengths = {127, 128, 129}}, MAMBA, 32, 32},
    {{"kda 32, lengths round a block of 16", .lengths = {15, 16, 17, 2, 33}}, KDA, 32, 32, 2, 2, DECAY_MIXED},
    {{"gdn 16x12, 300 documents of one token", .lengths = {1}, .repeat = 300, .longest = 300}, GDN, 16, 12},
    {{"kda 16x12, 200 documents of one token, longest 1", .lengths = {1}, .repeat = 200}, KDA, 16, 12},
    {{"mamba 16x12, 210 tiny documents", .lengths = {1, 1, 2}, .repeat = 70}, MAMBA, 16, 12},
    {{"gdn 128, pairs of chunks from odd and even places", .lengths = {64, 129, 128, 3, 260}}, GDN, 128, 128},
    {{"gdn 128, tiny documents among longer", .lengths = {1, 1, 66, 1, 2, 65}, .longest = 4096}, GDN, 128, 128},
    {{"gdn 16x8, 100 tiny documents on tensor cores", .lengths = {1, 2}, .repeat = 50}, GDN, 16, 8},
    {{"kda 16x8, 100 tiny documents on tensor cores", .lengths = {1, 2}, .repeat = 50}, KDA, 16, 8},

    /* Head sizes and groups. */
    {{"mamba 128x72, more heads in a group than warps", .lengths = {70, 9}}, MAMBA, 128, 72, 1, 5},
    {{"kda 128x72, grouped, a short second slice", .lengths = {70, 9}}, KDA, 128, 72, 2, 4},
    {{"gdn 320x8, a state too tall for shared memory", .lengths = {70, 3}}, GDN, 320, 8},
    {{"gdn 16x12, grouped", .lengths = {70, 1, 29}}, GDN, 16, 12, 2, 4},
    {{"kda 16x12, grouped", .lengths = {70, 1, 29}}, KDA, 16, 12, 2, 4},
    {{"mamba 16x12, grouped", .lengths = {70, 1, 29}}, MAMBA, 16, 12, 2, 6},
    {{"gdn 7x5, odd sizes", LAYOUT_DENSE, .lengths = {67, 9}}, GDN, 7, 5, 3, 3},
    {{"kda 24x40", .lengths = {67, 9}}, KDA, 24, 40, 2, 2},
    {{"gdn 96x192", .lengths = {70}}, GDN, 96, 192},
    {{"gdn 64, grouped", .lengths = {70, 20}}, GDN, 64, 64, 2, 4},
    {{"gdn 128, three chunks", LAYOUT_DENSE, .lengths = {150, 37}}, GDN, 128, 128},
    {{"kda 128, three chunks", LAYOUT_DENSE, .lengths = {150, 37}}, KDA, 128, 128},
    {{"bounded kda 128, three chunks", .lengths = {150, 37}}, KDA_BOUNDED, 128, 128},
    {{"gdn 128, grouped", .lengths = {70, 9}}, GDN, 128, 128, 1, 2},
    {{"gdn 128, three heads in a group, three chunks in a job", .lengths = {3, 66}}, GDN, 128, 128, 1, 3},
    {{"kda 128, two heads", .lengths = {70, 9}}, KDA, 128, 128, 2, 2},
    {{"mamba 128x64, grouped, three chunks", .lengths = {135, 9}}, MAMBA, 128, 64, 2, 4},
    {{"mamba 128", .lengths = {70, 9}}, MAMBA, 128, 128},
    {{"gdn 64x128", .lengths = {130, 5}}, GDN, 64, 128},
    {{"gdn 128x64", .lengths = {130, 5}}, GDN, 128, 64},
    {{"kda 64x128", .lengths = {70, 5}}, KDA, 64, 128},
    {{"bounded kda 128x64", .lengths = {70, 5}}, KDA_BOUNDED, 128, 64},
    {{"gdn 256", .lengths = {70}}, GDN, 256, 256},
    {{"kda 256", .lengths = {70}}, KDA, 256, 256},
    {{"mamba 256x64", .lengths = {70}}, MAMBA, 256, 64},
    {{"gdn 192x16, grouped, nearly equal keys", .lengths = {130}}, GDN, 192, 16, 2, 4, DECAY_NONE, .equal_keys = true},
    {{"kda 192x16, grouped, mixed decays", .lengths = {130, 9}}, KDA, 192, 16, 2, 4, DECAY_MIXED},

    /* Options. */
    {{"gdn 64, keys as they come", .lengths = {70, 30}}, GDN, 64, 64, .raw_qk = true},
    {{"kda 64, keys as they come", .lengths = {70, 30}}, KDA, 64, 64, .raw_qk = true},
    {{"gdn 128, keys as they come, and a skip", .lengths = {70, 30}}, GDN, 128, 128, .raw_qk = true,
     .other_skip = true},
    {{"gdn 64, with a skip", .lengths = {70}}, GDN, 64, 64, 1, 2, .other_skip = true},
    {{"gdn 64, a bounded scalar gate", .lengths = {70}}, GDN, 64, 64, .decay = DECAY_MIXED, .bounded = true},
    {{"mamba 64, no skip", .lengths = {70}}, MAMBA, 64, 64, .other_skip = true},
    {{"mamba 64, a frozen skip", .frozen = true, .lengths = {70}}, MAMBA, 64, 64},
    {{"gdn 128, nothing kept", .lengths = {130, 20}}, GDN, 128, 128, .forward_only = true},

    /* Every value that a gate can take. */
    {{"gdn 64, log-decay -30", .lengths = {130}}, GDN, 64, 64, .decay = DECAY_STRONGEST},
    {{"kda 64, log-decay -30", .lengths = {130}}, KDA, 64, 64, .decay = DECAY_STRONGEST},
    {{"mamba 64, log-decay -30", .lengths = {130}}, MAMBA, 64, 64, .decay = DECAY_STRONGEST},
    {{"kda 16x12, log-decay -30", .lengths = {130}}, KDA, 16, 12, .decay = DECAY_STRONGEST},
    {{"bounded kda 128, log-decay -5", .lengths = {130}}, KDA_BOUNDED, 128, 128, .decay = DECAY_STRONGEST},
    {{"gdn 128, mixed decays", .lengths = {130}}, GDN, 128, 128, .decay = DECAY_MIXED},
    {{"kda 128, mixed decays", .lengths = {130}}, KDA, 128, 128, .decay = DECAY_MIXED},
    {{"bounded kda 64, mixed decays", .lengths = {130}}, KDA_BOUNDED, 64, 64, .decay = DECAY_MIXED},
    {{"mamba 128x64, mixed decays", .lengths = {130}}, MAMBA, 128, 64, .decay = DECAY_MIXED},
    {{"gdn 128, log-decay -30", .lengths = {130}}, GDN, 128, 128, .decay = DECAY_STRONGEST},
    {{"kda 64, a flat block between steep ones", .lengths = {130}}, KDA, 64, 64, .decay = DECAY_STRIPED},
    {{"gdn 64, no decay", .lengths = {200}}, GDN, 64, 64, .decay = DECAY_NONE},
    {{"kda 64, no decay", .lengths = {200}}, KDA, 64, 64, .decay = DECAY_NONE},
    {{"mamba 64, no decay", .lengths = {200}}, MAMBA, 64, 64, .decay = DECAY_NONE},
    {{"gdn 128, nearly equal keys", .lengths = {130}}, GDN, 128, 128, .decay = DECAY_NONE, .equal_keys = true},
    {{"kda 64, nearly equal keys", .lengths = {130}}, KDA, 64, 64, .decay = DECAY_NONE, .equal_keys = true},

    /* No bit depends on a later token or on another document. */
    {{"gdn 128, rewritten from token 20", .lengths = {40}, .rewrite = {20, 40}}, GDN, 128, 128, .decay = DECAY_MIXED},
    {{"kda 128, rewritten from token 20", .lengths = {40}, .rewrite = {20, 40}}, KDA, 128, 128, .decay = DECAY_MIXED},
    {{"bounded kda 128, rewritten from token 20", .lengths = {40}, .rewrite = {20, 40}}, KDA_BOUNDED, 128, 128,
     .decay = DECAY_MIXED},
    {{"mamba 128x64, rewritten from token 20", .lengths = {40}, .rewrite = {20, 40}}, MAMBA, 128, 64,
     .decay = DECAY_MIXED},
    {{"kda 16x12, rewritten in a second chunk", .lengths = {9, 100, 9}, .rewrite = {86, 109}}, KDA, 16, 12},
    {{"gdn 64, first document rewritten", .lengths = {45, 70, 13}, .rewrite = {0, 45}}, GDN, 64, 64},
    {{"kda 64, middle document rewritten", .lengths = {45, 70, 13}, .rewrite = {45, 115}}, KDA, 64, 64},
    {{"mamba 64, middle document rewritten", .lengths = {45, 70, 13}, .rewrite = {45, 115}}, MAMBA, 64, 64},

    /* State: one document continues, one is fresh, one has no slot, and one slot has no document. */
#define STATES .lengths = {70, 20, 5, 1}, .slot_count = 4, .slots = {2, 0, -1, 3}, .past = {9, 0, 0, 100}
    {{"gdn 128, states", STATES}, GDN, 128, 128},
    {{"kda 64, states", STATES}, KDA, 64, 64, 2, 2},
    {{"bounded kda 128, states", STATES}, KDA_BOUNDED, 128, 128},
    {{"mamba 128x64, states", STATES}, MAMBA, 128, 64, 1, 2},
    {{"gdn 128, grouped, states at both ends of pairs", .lengths = {130, 128}, .slot_count = 2, .slots = {1, 0},
      .past = {9, 70}}, GDN, 128, 128, 1, 2},
    {{"kda 136x8, states in two panels", STATES}, KDA, 136, 8, 2, 2},
    {{"mamba 256x72, states in two panels", STATES}, MAMBA, 256, 72, 1, 2},
    {{"gdn 16x12, states", STATES}, GDN, 16, 12, 2, 4},
    {{"gdn 64, states without their gradients", STATES}, GDN, 64, 64, .no_state_gradients = true},
    {{"gdn 64x128, states in place", STATES}, GDN, 64, 128, .forward_only = true},
#define STEP .lengths = {1, 1, 1, 1}, .slot_count = 4, .slots = {2, 0, -1, 3}, .past = {9, 0, 0, 100}
    {{"gdn 128, one step in place", STEP}, GDN, 128, 128, 1, 2, .forward_only = true},
    {{"kda 24x40, one step in place", LAYOUT_MISALIGNED, STEP}, KDA, 24, 40, 2, 2, .forward_only = true},
    {{"mamba 128x64, one step in place", STEP}, MAMBA, 128, 64, 2, 4, .forward_only = true},
    {{"kda 20x72, one step, with rows and columns that end early", STEP}, KDA, 20, 72, 2, 2, .forward_only = true},
    {{"gdn 136x6, one step in the general form", STEP}, GDN, 136, 6, .forward_only = true},
    {{"gdn 64, one step with gradients", STEP}, GDN, 64, 64},
#define DECODING .lengths = {80, 80}, .slot_count = 3, .slots = {2, 0}, .steps = 4
    {{"gdn 128, decoding", DECODING, .prompt = 60}, GDN, 128, 128, .forward_only = true},
    {{"kda 64, decoding from nothing", DECODING}, KDA, 64, 64, .forward_only = true},
    {{"mamba 128x64, decoding", DECODING, .prompt = 3}, MAMBA, 128, 64, 1, 2, .forward_only = true},
    {{"gdn 16x12, decoding", DECODING, .prompt = 60}, GDN, 16, 12, 2, 4, .forward_only = true},

    /* Alignment and offsets. */
    {{"gdn 128, misaligned", LAYOUT_MISALIGNED, STATES}, GDN, 128, 128},
    {{"kda 64, misaligned", LAYOUT_MISALIGNED, .lengths = {70, 9}}, KDA, 64, 64, 2, 2},
    {{"mamba 128x64, misaligned", LAYOUT_MISALIGNED, .lengths = {70, 9}}, MAMBA, 128, 64, 1, 2},
    {{"kda 64, each operand misaligned", LAYOUT_EACH_MISALIGNED, .lengths = {20}, .slot_count = 1, .past = {5}}, KDA,
     64, 64},
    {{"gdn 64, offsets past 2^31", LAYOUT_HUGE, .lengths = {110}, .repeat = 10}, GDN, 64, 64},
    {{"kda 16x12, offsets past 2^31", LAYOUT_HUGE, .lengths = {110}, .repeat = 10}, KDA, 16, 12},
    {{"kda 128, offsets past 2^31", LAYOUT_HUGE, .large = true, .lengths = {110}, .repeat = 10}, KDA, 128, 128},
    {{"mamba 128x64, offsets past 2^31", LAYOUT_HUGE, .large = true, .lengths = {110}, .repeat = 10}, MAMBA, 128, 64},

    /* Enough blocks to fill a GPU, and documents long enough to be split. */
    {{"gdn 128, 16 key and 32 value heads", .large = true, .lengths = {300, 66, 1, 145}}, GDN, 128, 128, 16, 32},
    {{"bounded kda 128, 16 heads", .large = true, .lengths = {300, 66, 1, 145}}, KDA_BOUNDED, 128, 128, 16, 16},
    {{"mamba 128x64, 64 heads in 8 groups", .large = true, .lengths = {300, 66, 1, 145}}, MAMBA, 128, 64, 8, 64},
    {{"gdn 128, several pairs of chunks a block", .large = true, .lengths = {66, 1, 2, 3, 1}, .repeat = 4}, GDN,
     128, 128, 16, 16},
    {{"kda 128, several chunks a block, grouped", .large = true, .lengths = {66, 1, 2, 3, 1}, .repeat = 3}, KDA,
     128, 128, 8, 16},
    {{"gdn 128, 4100 tokens", .large = true, .lengths = {4100}}, GDN, 128, 128, 2, 2, DECAY_NONE},
    {{"gdn 128, 300 documents of one token", .large = true, .lengths = {1}, .repeat = 300, .longest = 300}, GDN, 128,
     128, 2, 2},
};
/* clang-format on */

static bool is_bounded(const ScanCase *c) {
    return c->bounded || c->mixer == KDA_BOUNDED;
}

static double uniform_at(uint64_t key, int64_t r, int64_t c) {
    return random_uniform(random_bits(key, (uint64_t)r), (uint64_t)c);
}

static float fill_log_decay(const Case *row, uint64_t key, int64_t r, int64_t column) {
    static const double ranges[][2] = {
        [DECAY_SLOW] = {1e-3, 5e-2},
        [DECAY_MIXED] = {1e-4, 20},
        [DECAY_STRONGEST] = {29.9, 30},
        [DECAY_NONE] = {1e-7, 1e-5},
    };
    const ScanCase *c = (const ScanCase *)row;
    if (c->decay == DECAY_STRIPED) return r / 16 % 2 ? (float)(-0.6 * uniform_at(key, r, column)) : -5;
    const double *range = ranges[c->decay];
    const double size = range[0] * pow(range[1] / range[0], uniform_at(key, r, column));
    return (float)-(is_bounded(c) ? fmin(size, 5) : size);
}

static float fill_beta(const Case *row, uint64_t key, int64_t r, int64_t column) {
    const double u = uniform_at(key, r, column);
    return (float)(((const ScanCase *)row)->equal_keys ? 1 - 0.02 * u : u);
}

static float fill_equal_keys(const Case *row, uint64_t key, int64_t r, int64_t column) {
    return random_normal(key, (uint64_t)column) + 0.1F * random_normal(random_bits(key, (uint64_t)r), (uint64_t)column);
}

static Scan declare_forward(Trial *t, const ScanCase *c) {
    Scan s = {
        .rule = c->mixer == MAMBA ? SCAN_ADDITIVE : SCAN_DELTA,
        .key_heads = c->key_heads > 0 ? c->key_heads : 1,
        .value_heads = c->value_heads > 0 ? c->value_heads : 1,
        .key_dim = c->key_dim,
        .value_dim = c->value_dim,
        .normalise_qk = c->mixer != MAMBA && !c->raw_qk,
        .scale = c->mixer == MAMBA ? 1 : 1 / sqrtf((float)c->key_dim),
    };
    const int64_t keys = (int64_t)s.key_heads * s.key_dim, values = (int64_t)s.value_heads * s.value_dim;
    const int64_t gates = (int64_t)s.value_heads * (c->mixer == KDA || c->mixer == KDA_BOUNDED ? s.key_dim : 1);
    const float key_spread = s.normalise_qk ? 1 : 0.9F / sqrtf((float)s.key_dim); /* long keys are unstable */
    s.q = INPUT(t, "q", t->tokens, keys);
    s.k = INPUT(t, "k", t->tokens, keys, .spread = key_spread, .fill = c->equal_keys ? fill_equal_keys : NULL);
    s.v = INPUT(t, "v", t->tokens, values);
    s.log_decay = INPUT(t, "log_decay", t->tokens, gates, STORED_FP32, .fill = fill_log_decay);
    s.beta = INPUT(t, "beta", t->tokens, s.value_heads, STORED_FP32, .fill = fill_beta);
    s.skip = PARAMETER(t, "skip", s.value_heads, .spread = c->mixer == MAMBA ? 1 : 0.05F,
                       .absent = (c->mixer == MAMBA) == c->other_skip);
    s.o = OUTPUT(t, "o", t->tokens, values);

    const int64_t state_rows = (int64_t)c->base.slot_count * s.value_heads * s.key_dim;
    if (state_rows > 0 && c->forward_only) {
        s.initial_state = s.final_state = FLOATS(t, "state", ROLE_UPDATED, state_rows, s.value_dim, .spread = 0.3F);
    } else if (state_rows > 0) {
        s.initial_state = FLOATS(t, "initial_state", ROLE_INPUT, state_rows, s.value_dim, .spread = 0.3F);
        s.final_state = FLOATS(t, "final_state", ROLE_OUTPUT, state_rows, s.value_dim, .partial = true);
    }
    return s;
}

static void run_pieces(Trial *t, const Scan *whole) {
    for (Piece piece = {0}; trial_next_piece(t, &piece);) {
        Scan s = *whole;
        s.borders = piece.borders;
        Matrix *const by_token[] = {&s.q, &s.k, &s.v, &s.log_decay, &s.beta, &s.o};
        for (size_t i = 0; i < COUNT(by_token); i++) *by_token[i] = piece_rows(&piece, *by_token[i]);
        LAUNCH(t, scan, &s);
    }
}

static void declare_backward(Trial *t, const ScanCase *c, Scan *s) {
    s->d_o = UPSTREAM(t, "d_o", s->o.data);
    s->dq = GRADIENT(t, "dq", s->q.data);
    s->dk = GRADIENT(t, "dk", s->k.data);
    s->dv = GRADIENT(t, "dv", s->v.data);
    s->d_beta = GRADIENT(t, "d_beta", s->beta.data);
    s->d_skip = PARAMETER_GRADIENT(t, "d_skip", s->skip);

    /* Where no state reaches the next token, the decay's gradient is a difference of equal terms of d_beta's size. */
    const bool vanishes = c->decay == DECAY_STRONGEST || (c->base.lengths[0] == 1 && c->base.lengths[1] == 0);
    s->d_log_decay = GRADIENT(t, "d_log_decay", s->log_decay.data, .floor_of = vanishes ? s->d_beta.data : NULL,
                              .floor_share = sqrtf((float)s->beta.cols / (float)s->log_decay.cols));
    if (c->no_state_gradients) return;
    s->d_final_state = UPSTREAM(t, "d_final_state", s->final_state, .spread = 0.1F).data;
    s->d_initial_state = GRADIENT(t, "d_initial_state", s->initial_state, .partial = true).data;
}

static void run_scan(Trial *t, const void *row) {
    const ScanCase *c = row;
    Scan s = declare_forward(t, c);
    if (c->forward_only) {
        run_pieces(t, &s);
        return;
    }
    s.borders = trial_borders(t);
    s.kept = trial_scan_kept(t, &s);
    LAUNCH(t, scan, &s);
    declare_backward(t, c, &s);
    s.o.data = NULL; /* the backward pass may not read it */
    LAUNCH(t, scan_backward, &s);
}

int main(void) {
    const Suite suite = {"scan", run_scan, ROWS(cases)};
    return run_suites(&suite, 1);
}
