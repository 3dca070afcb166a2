/* What comes before a scan: the short convolution and the gates. */
#include <math.h>

#include "kernels/harness.h"

typedef struct ConvCase {
    Case base;
    int64_t channels;
    int width;
    bool bias;
} ConvCase;

/* clang-format off */
static const ConvCase conv_cases[] = {
    {{"one token", .lengths = {1}}, 64, 4},
    {{"lengths round a chunk", LAYOUT_DENSE, .lengths = {63, 64, 65, 1}}, 64, 4},
    {{"lengths round two chunks", .lengths = {127, 128, 129}}, 32, 4, .bias = true},
    {{"documents shorter than the taps", .lengths = {1, 2, 3, 4, 5}, .repeat = 9}, 40, 4, .bias = true},
    {{"300 documents of one token", .lengths = {1}, .repeat = 300, .longest = 300}, 16, 4},
    {{"odd channels", LAYOUT_DENSE, .lengths = {70, 1, 29}}, 37, 4, .bias = true},
    {{"1032 channels", .lengths = {20, 13}}, 1032, 4},
    {{"one tap", .lengths = {20, 13}}, 32, 1, .bias = true},
    {{"two taps", .lengths = {70, 13}}, 32, 2},
    {{"three taps", .lengths = {70, 13}}, 32, 3, .bias = true},
    {{"five taps", .lengths = {70, 3}}, 32, 5},
    {{"eleven taps", .lengths = {70, 7}}, 24, 11, .bias = true},
    {{"frozen", .frozen = true, .lengths = {20, 13}}, 32, 4, .bias = true},
    {{"rewritten from token 20", .lengths = {40}, .rewrite = {20, 40}}, 64, 4},
    {{"middle document rewritten", .lengths = {45, 70, 13}, .rewrite = {45, 115}}, 64, 4},

    /* Documents that continue, with more and fewer tokens than the history; a fresh one; one with no slot. */
#define HISTORY .lengths = {70, 2, 5, 2, 1}, .slot_count = 5, .slots = {2, 0, -1, 4, 3}, .past = {9, 0, 0, 100, 1}
    {{"history", HISTORY}, 64, 4, .bias = true},
    {{"history, seven taps, misaligned", LAYOUT_MISALIGNED, HISTORY}, 37, 7},
    {{"one step", .lengths = {1, 1, 1}, .slot_count = 3, .slots = {2, -1, 0}, .past = {9, 0, 0}}, 264, 4},
    {{"decoding", .lengths = {30, 30}, .slot_count = 3, .slots = {2, 0}, .prompt = 2, .steps = 5}, 64, 4},
    {{"decoding from nothing", .lengths = {30, 30}, .slot_count = 2, .slots = {1, 0}, .steps = 5}, 13, 3},

    {{"each operand misaligned", LAYOUT_EACH_MISALIGNED, .lengths = {20, 3}}, 64, 4, .bias = true},
    {{"offsets past 2^31", LAYOUT_HUGE, .lengths = {110}, .repeat = 10}, 64, 4},
    {{"6144 channels", LAYOUT_DENSE, .large = true, .lengths = {300, 66, 1, 145}}, 6144, 4},
    {{"9000 tokens", .large = true, .lengths = {4100, 4900}}, 128, 4, .bias = true},
};
/* clang-format on */

static void run_conv(Trial *t, const void *row) {
    const ConvCase *c = row;
    ShortConv whole = {.width = c->width};
    whole.weight = FLOATS(t, "weight", ROLE_INPUT, c->channels, c->width, .spread = 0.7F);
    whole.bias = PARAMETER(t, "bias", c->channels, .absent = !c->bias);
    whole.x = INPUT(t, "x", t->tokens, c->channels);
    whole.y = OUTPUT(t, "y", t->tokens, c->channels);
    whole.history = FLOATS(t, "history", ROLE_UPDATED, (int64_t)c->base.slot_count * (c->width - 1), c->channels,
                           .accuracy = ACCURATE_EXACTLY, .on_grid = true, .absent = c->base.slot_count == 0);
    ShortConv s = whole;
    for (Piece piece = {0}; trial_next_piece(t, &piece);) {
        s.borders = piece.borders;
        s.x = piece_rows(&piece, whole.x);
        s.y = piece_rows(&piece, whole.y);
        LAUNCH(t, short_conv, &s);
    }
    if (s.history) return;
    s.dy = UPSTREAM(t, "dy", s.y.data);
    s.dx = GRADIENT(t, "dx", s.x.data);
    s.d_weight = PARAMETER_GRADIENT(t, "d_weight", s.weight);
    s.d_bias = PARAMETER_GRADIENT(t, "d_bias", s.bias);
    LAUNCH(t, short_conv_backward, &s);
}

typedef struct GatesCase {
    Case base;
    int heads, channels; /* of each head */
    bool mamba;
    float lower_bound, step_min, step_max; /* a step_max of 0: no limit */
    float mean, spread;
} GatesCase;

/* clang-format off */
static const GatesCase gates_cases[] = {
    {{"gdn", LAYOUT_DENSE, .lengths = {65}}, 16, 1},
    {{"gdn, one token", .lengths = {1}}, 6, 1},
    {{"gdn, 1500 tokens", .lengths = {1500}}, 3, 1},
    {{"gdn, frozen", .frozen = true, .lengths = {9}}, 4, 1},
    {{"gdn, softplus far out", .lengths = {63}}, 8, 1, .spread = 50},
    {{"gdn, steps near 1e-5", .lengths = {63}}, 8, 1, .mean = -12, .spread = 1},
    {{"kda", .lengths = {63}}, 3, 128},
    {{"kda, heads of 12", .lengths = {129}}, 4, 12},
    {{"kda, bounded", .lengths = {33}}, 3, 64, .lower_bound = -5},
    {{"kda, bounded and far out", .lengths = {33}}, 3, 64, .lower_bound = -5, .spread = 50},
    {{"mamba", .lengths = {129}}, 64, 1, .mamba = true},
    {{"mamba, steps near 1e-5", .lengths = {63}}, 8, 1, .mamba = true, .mean = -12, .spread = 1},
    {{"mamba, clamped steps", .lengths = {63}}, 10, 1, .mamba = true, .step_min = 0.3F, .step_max = 1.53F},
    {{"each operand misaligned", LAYOUT_EACH_MISALIGNED, .lengths = {9}}, 8, 16},

    /* A GPU has another forward kernel above 128 tokens. */
    {{"gdn, softplus far out, 130 tokens", .lengths = {130}}, 8, 1, .spread = 50},
    {{"kda, bounded and far out, 130 tokens", .lengths = {130}}, 3, 16, .lower_bound = -5, .spread = 50},
    {{"mamba, clamped steps, 130 tokens", .lengths = {130}}, 10, 1, .mamba = true, .step_min = 0.3F, .step_max = 1.53F},
    {{"misaligned, 130 tokens", LAYOUT_MISALIGNED, .lengths = {130}}, 8, 16},
    {{"offsets past 2^31", LAYOUT_HUGE, .lengths = {1100}}, 4, 16},
    {{"kda, 16 heads", LAYOUT_DENSE, .large = true, .lengths = {1100}}, 16, 128, .lower_bound = -5},
};
/* clang-format on */

/* Everything is computed in fp32 from the same inputs, so only the narrow gradients may be coarser. */
static void run_gates(Trial *t, const void *row) {
    const GatesCase *c = row;
    const int64_t width = (int64_t)c->heads * c->channels;
    const bool clamped = c->step_max > 0;
    ScanGates g = {c->heads, c->lower_bound, c->step_min, clamped ? c->step_max : INFINITY};
    g.a_log = PARAMETER(t, "a_log", c->heads, .spread = 0.7F);
    g.dt_bias = PARAMETER(t, "dt_bias", width, .on_grid = clamped);
    g.raw_decay = INPUT(t, "raw_decay", t->tokens, width, .mean = c->mean, .spread = c->spread, .on_grid = clamped);
    g.raw_beta = INPUT(t, "raw_beta", t->tokens, c->heads, .spread = c->spread, .absent = c->mamba);
    g.log_decay = OUTPUT(t, "log_decay", t->tokens, width, STORED_FP32, .accuracy = ACCURATE_TO_FP32);
    g.beta = OUTPUT(t, "beta", t->tokens, c->heads, STORED_FP32, .accuracy = ACCURATE_TO_FP32);
    LAUNCH(t, scan_gates, &g);

    const float lift = expf(-c->mean); /* keeps the gradient of a tiny step within fp16's range */
    g.d_log_decay = UPSTREAM(t, "d_log_decay", g.log_decay.data, .spread = lift);
    g.d_beta = UPSTREAM(t, "d_beta", g.beta.data, .spread = c->mamba ? lift : 1);
    g.d_raw_decay = GRADIENT(t, "d_raw_decay", g.raw_decay.data);
    g.d_raw_beta = GRADIENT(t, "d_raw_beta", g.raw_beta.data);
    g.d_a_log = PARAMETER_GRADIENT(t, "d_a_log", g.a_log, .accuracy = ACCURATE_TO_FP32);
    g.d_dt_bias = PARAMETER_GRADIENT(t, "d_dt_bias", g.dt_bias, .accuracy = ACCURATE_TO_FP32);
    LAUNCH(t, scan_gates_backward, &g);
}

int main(void) {
    const Suite suites[] = {
        {"short_conv", run_conv, ROWS(conv_cases)},
        {"scan_gates", run_gates, ROWS(gates_cases)},
    };
    return run_suites(suites, COUNT(suites));
}
