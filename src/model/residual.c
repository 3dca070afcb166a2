#include "model/residual.h"

#include "graph/ops/combine.h"
#include "graph/ops/rope.h"
#include "graph/ops/streams.h"
#include "kernels/sinkhorn.h"

static DType stream_type(const Residual *residual, const Tensor *x) {
    return residual->config->fp32 ? DTYPE_F32 : x->dtype;
}

/* A projection outside any layer: the tensor ranks divide its rows, and then share their results. */
static Tensor *project_residual(Scope *s, const char *name, Tensor *x, int64_t size) {
    Tensor *own = project(s, name, gather_tokens(s, x), false, .shape = {size}, .shard = SHARD_ROWS);
    return sum_partial(s, among_columns(s, own, size));
}

/* One stream. A layer's output is pending until the next norm, which adds it as it reads. */

static void sum_start(Scope *s, Residual *residual, Tensor *x) {
    residual->streams = combine(s, x, NULL, stream_type(residual, x));
}

/* eh_proj [ahead | norm(onward)] */
static void sum_start_depth(Scope *s, Residual *residual, Tensor *ahead, Tensor *onward, const NormWeights *norm) {
    Tensor *both = join(s, ahead, add_norm(s, &onward, NULL, norm));
    sum_start(s, residual, project_residual(s, "eh_proj", both, width(ahead)));
}

static Tensor *sum_read(Scope *s, Residual *residual, const NormWeights *norm) {
    return add_norm(scope_part(s, "layernorm"), &residual->streams, residual->pending, norm);
}

static void sum_add(Scope *s, Residual *residual, Tensor *delta) {
    residual->pending = delta;
}

static Tensor *sum_finish(Scope *s, Residual *residual, const NormWeights *norm) {
    residual->onward = add_norm(s, &residual->streams, residual->pending, norm);
    return residual->onward;
}

static Tensor *sum_settle(Scope *s, Residual *residual) {
    return combine(s, residual->streams, residual->pending, residual->streams->dtype);
}

static const ResidualForm plain_sum = {
    .start = sum_start,
    .start_depth = sum_start_depth,
    .read = sum_read,
    .add = sum_add,
    .finish = sum_finish,
    .settle = sum_settle,
};

/* Hyper-connections. The weights that a layer's read finds are pending until it adds. */

static void hyper_start(Scope *s, Residual *residual, Tensor *x) {
    residual->streams = start_streams(s, x, residual->config->streams.streams, stream_type(residual, x));
}

/* Stream j is e_proj ahead + h_proj norm(stream j of onward). */
static void hyper_start_depth(Scope *s, Residual *residual, Tensor *ahead, Tensor *onward, const NormWeights *norm) {
    const int64_t hidden = width(ahead);
    Tensor *common = project_residual(s, "e_proj", ahead, hidden);
    for (int64_t first = 0; first < width(onward); first += hidden) {
        Tensor *x = columns(s, onward, first, hidden);
        x = project_residual(s, "h_proj", add_norm(s, &x, NULL, norm), hidden);
        x = combine(s, x, common, stream_type(residual, x));
        residual->streams = first == 0 ? x : join(s, residual->streams, x);
    }
}

/* Finds `count` weights for each token, and merges the streams by the first of them. */
static Tensor *weigh_and_merge(Scope *s, Residual *residual, int64_t count, int64_t scales) {
    const ResidualConfig *c = residual->config;
    /* The streams in fp32, and their norm, are too large to keep. */
    Scope *cheap = scope_fleeting(s);
    const RopeInputs rms = {.head_dim = width(residual->streams), .norm = &(NormWeights){.eps = c->norm_eps}};
    Tensor *joined = rope(cheap, combine(cheap, residual->streams, NULL, DTYPE_F32), &rms, residual->batch);
    Tensor *logits = project(s, "mapping_proj", joined, false, .shape = {count}, .fp32 = true);
    s->graph->convention.per_token -= logits->producer->flops.per_token; /* as Megatron counts */
    Tensor *scale = param(s, "scale", .shape = {scales}, .init = INIT_ONES, .fp32 = true);
    Tensor *base = param(s, "base", .shape = {count}, .init = INIT_ZEROS, .fp32 = true);
    residual->pending = stream_weights(s, &c->streams, logits, scale, base);
    return merge_streams(s, residual->streams, columns(s, residual->pending, 0, c->streams.streams));
}

static Tensor *hyper_read(Scope *s, Residual *residual, const NormWeights *norm) {
    const int64_t c = residual->config->streams.streams;
    Scope *own = scope_part(scope_child(s, "hyper_connection"), "mhc");
    Tensor *x = weigh_and_merge(own, residual, (2 + c) * c, STREAM_SCALES);
    return add_norm(scope_part(s, "layernorm"), &x, NULL, norm);
}

static void hyper_add(Scope *s, Residual *residual, Tensor *delta) {
    const int64_t c = residual->config->streams.streams;
    Tensor *spread = columns(s, residual->pending, c, c), *mix = columns(s, residual->pending, 2 * c, c * c);
    residual->streams = add_to_streams(s, residual->streams, mix, delta, spread);
}

static Tensor *hyper_finish(Scope *s, Residual *residual, const NormWeights *norm) {
    residual->streams->transient = false; /* or the last layer would be repeated just to rebuild them */
    residual->onward = residual->streams;
    Tensor *x = weigh_and_merge(scope_child(s, "hyper_head"), residual, residual->config->streams.streams, 1);
    return add_norm(s, &x, NULL, norm);
}

static Tensor *hyper_settle(Scope *s, Residual *residual) {
    return residual->streams;
}

static const ResidualForm hyper_connections = {
    .start = hyper_start,
    .start_depth = hyper_start_depth,
    .read = hyper_read,
    .add = hyper_add,
    .finish = hyper_finish,
    .settle = hyper_settle,
};

ResidualConfig residual_configure(Settings *settings, const SharedConfig *shared) {
    ResidualConfig config = {&plain_sum, setting_switch(settings, "fp32-residual-connection")};
    if (!options_switch(settings->options, "enable-hyper-connections")) {
        static const char *const idle[] = {"num-residual-streams", "mhc-sinkhorn-iterations", "mhc-epsilon"};
        for (size_t i = 0; i < COUNT(idle); i++) {
            settings_check(settings, !options_given(settings->options, idle[i]),
                           "--%s needs --enable-hyper-connections.", idle[i]);
        }
        return config;
    }
    settle_switch(settings, "enable-hyper-connections", true);
    config.form = &hyper_connections;
    config.streams.streams = (int)setting_int(settings, "num-residual-streams", 0);
    config.streams.iterations = (int)setting_int(settings, "mhc-sinkhorn-iterations", 0);
    config.streams.eps = (float)setting_number(settings, "mhc-epsilon", 0);
    config.norm_eps = shared->norm.eps;
    return config;
}
