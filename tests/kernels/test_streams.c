/* Hyper-connections: the weights of the streams, and their mixing. */
#include "kernels/harness.h"

typedef struct WeightsCase {
    Case base;
    int streams, iterations;
    bool merging; /* p alone */
    float eps;
} WeightsCase;

/* clang-format off */
static const WeightsCase weights_cases[] = {
    {{"DeepSeek-V4's", .lengths = {70}}, 4, 20, .eps = 1e-6F},
    {{"one iteration divides only columns", LAYOUT_DENSE, .lengths = {33}}, 4, 1, .eps = 1e-6F},
    {{"an eps that shows where it is added", .lengths = {9}}, 3, 3, .eps = 0.1F},
    {{"one stream", .lengths = {9}}, 1, 2, .eps = 0.1F},
    {{"nine streams, misaligned", LAYOUT_MISALIGNED, .lengths = {5}}, 9, 4, .eps = 1e-6F},
    {{"merging", .lengths = {70}}, 4, 20, .merging = true, .eps = 0.1F},
    {{"frozen", .frozen = true, .lengths = {9}}, 2, 5, .eps = 1e-6F},
    {{"several tasks", .lengths = {600}}, 4, 20, .eps = 1e-6F},
};
/* clang-format on */

static void run_weights(Trial *t, const void *row) {
    const WeightsCase *c = row;
    const int64_t count = c->merging ? c->streams : (2 + (int64_t)c->streams) * c->streams;
    StreamWeights op = {c->streams, c->iterations, c->eps};
    op.scale = PARAMETER(t, "scale", c->merging ? 1 : 3, .mean = 1, .spread = 0.3F);
    op.base = PARAMETER(t, "base", count);
    op.logits = INPUT(t, "logits", t->tokens, count, STORED_FP32);
    op.weights = OUTPUT(t, "weights", t->tokens, count, STORED_FP32);
    LAUNCH(t, stream_weights, &op);

    op.d_weights = UPSTREAM(t, "d_weights", op.weights.data);
    op.d_logits = GRADIENT(t, "d_logits", op.logits.data);
    op.d_scale = PARAMETER_GRADIENT(t, "d_scale", op.scale);
    op.d_base = PARAMETER_GRADIENT(t, "d_base", op.base);
    LAUNCH(t, stream_weights_backward, &op);
}

typedef struct MixCase {
    Case base;
    int inputs, outputs;
    int64_t width;
    bool delta;
    Storage streams;
} MixCase;

/* clang-format off */
static const MixCase mix_cases[] = {
    {{"starting the streams", .lengths = {9}}, 0, 4, 32, .delta = true},
    {{"reading", LAYOUT_DENSE, .lengths = {9}}, 4, 1, 32},
    {{"adding", .lengths = {9}}, 4, 4, 32, .delta = true},
    {{"adding to fp32 streams", .lengths = {9}}, 3, 3, 40, .delta = true, .streams = STORED_FP32},
    {{"an odd width, misaligned", LAYOUT_MISALIGNED, .lengths = {9}}, 2, 2, 13, .delta = true},
    {{"wider than a block", .lengths = {5}}, 2, 2, 1100, .delta = true},
    {{"offsets past 2^31", LAYOUT_HUGE, .lengths = {1100}}, 2, 2, 16, .delta = true},
    {{"DeepSeek-V4's", .large = true, .lengths = {300}}, 4, 4, 4096, .delta = true},
};
/* clang-format on */

static void run_mix(Trial *t, const void *row) {
    const MixCase *c = row;
    const bool starting = c->inputs == 0;
    MixStreams op = {c->inputs, c->outputs, c->width};
    op.x = INPUT(t, "x", t->tokens, c->inputs * c->width, c->streams, .absent = starting);
    op.mix = INPUT(t, "mix", t->tokens, (int64_t)c->inputs * c->outputs, STORED_FP32, .absent = starting);
    op.delta = INPUT(t, "delta", t->tokens, c->width, .absent = !c->delta);
    op.spread = INPUT(t, "spread", t->tokens, c->outputs, STORED_FP32, .absent = starting || !c->delta);
    op.y = OUTPUT(t, "y", t->tokens, c->outputs * c->width, c->streams);
    LAUNCH(t, mix_streams, &op);

    op.dy = UPSTREAM(t, "dy", op.y.data);
    op.dx = GRADIENT(t, "dx", op.x.data);
    op.d_mix = GRADIENT(t, "d_mix", op.mix.data, .accuracy = ACCURATE_TO_FP32);
    op.d_delta = GRADIENT(t, "d_delta", op.delta.data);
    op.d_spread = GRADIENT(t, "d_spread", op.spread.data, .accuracy = ACCURATE_TO_FP32);
    LAUNCH(t, mix_streams_backward, &op);
}

int main(void) {
    const Suite suites[] = {
        {"stream_weights", run_weights, ROWS(weights_cases), .fp32_only = true},
        {"mix_streams", run_mix, ROWS(mix_cases)},
    };
    return run_suites(suites, COUNT(suites));
}
