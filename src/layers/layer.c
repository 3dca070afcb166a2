/* The parts of which layers are made: each declares its parameters and applies them. */
#include "layers/layer.h"

#include <math.h>

#include "graph/ops/linear.h"
#include "graph/ops/short_conv.h"

NormWeights norm_weights(Scope *s, const char *prefix, int64_t size, NormConfig config) {
    Arena *arena = s->graph->arena;
    NormWeights weights = {.zero_centred = config.zero_centred, .eps = config.eps};
    weights.weight = param(s, arena_printf(arena, "%sweight", prefix), .shape = {size},
                           .init = config.zero_centred ? INIT_ZEROS : INIT_ONES, .role = config.role);
    if (config.subtract_mean) {
        weights.bias =
            param(s, arena_printf(arena, "%sbias", prefix), .shape = {size}, .init = INIT_ZEROS, .role = config.role);
    }
    return weights;
}

Tensor *project_by(Scope *s, const char *name, Tensor *x, bool biased, const ParamSpec *weight) {
    s = scope_child(s, name);
    ParamSpec spec = *weight;
    spec.shape[1] = width(x) * (spec.shard == SHARD_COLUMNS ? tensor_group(s)->size : 1);
    Tensor *matrix = param_tensor(s, "weight", &spec);

    spec.shape[1] = 0;
    spec.init = INIT_ZEROS;
    const bool partial = spec.shard == SHARD_COLUMNS || spec.takes_partial;
    if (partial) spec.shard = SHARD_NONE;
    Tensor *bias = biased ? param_tensor(s, "bias", &spec) : NULL;
    return linear(s, x, matrix, partial && tensor_group(s)->rank > 0 ? NULL : bias);
}

Tensor *convolve(Scope *s, Tensor *x, int64_t taps, bool biased, const Batch *batch) {
    const float bound = 1 / sqrtf((float)taps);
    Section *whole = arena_copy(s->graph->arena, x->sections.items, (size_t)x->sections.count * sizeof(Section));
    for (int i = 0; i < x->sections.count; i++) {
        whole[i].size *= tensor_group(s)->size;
        whole[i].heads *= tensor_group(s)->size;
    }
    const ParamSpec bias = {
        .rows = {whole, x->sections.count}, .shard = SHARD_ROWS, .init = INIT_UNIFORM, .bound = bound};
    Tensor *weight = param(s, "conv1d.weight", .rows = bias.rows, .shape = {0, 1, taps}, .shard = SHARD_ROWS,
                           .init = INIT_UNIFORM, .bound = bound, .as_array = true);
    return short_conv(s, x, weight, biased ? param_tensor(s, "conv1d.bias", &bias) : NULL, batch);
}
