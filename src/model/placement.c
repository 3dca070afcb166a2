#include "model/placement.h"

bool config_has_experts(const ModelConfig *config) {
    return strchr(config->pattern, 'E') || (config->mtp.block && strchr(config->mtp.block, 'E'));
}

static bool collect_limits(const ModelConfig *config, Limits *limits, Error *err) {
    const RankLayout *layout = limits->layout;
    for (int i = 0; i < config->stored_layer_count; i++) {
        const Layer *layer = &config->layers[i];
        if (layer->kind->check_layout) {
            layer->kind->check_layout(layer->config, limits);
        } else if (layout->tensor * layout->context > 1) {
            return user_error(err,
                              "%c (%s) layers cannot be divided among tensor or context ranks.\n"
                              "--tensor-model-parallel-size and --context-parallel-size can only be 1.",
                              layer->kind->symbol, layer->kind->title);
        }
    }
    if (config->mtp.stored_blocks > 0) limit_ranks(limits, AXIS_TENSOR, config->shared.hidden, "--hidden-size");
    if (config->vocabulary < layout->tensor) limit_ranks(limits, AXIS_TENSOR, config->vocabulary, "the vocabulary");
    return true;
}

bool placement_check(const ModelConfig *config, const RankLayout *layout, Error *err) {
    Limits limits = {arena_new(), layout};
    const bool ok = collect_limits(config, &limits, err) && limits_check(&limits, err);
    arena_free(limits.arena);
    return ok;
}

bool placement_resolve(Arena *arena, const Options *options, const ModelConfig *config, int ranks, RankLayout *layout,
                       Segments *segments, Error *err) {
    return layout_resolve(options, ranks, config_has_experts(config), layout, err) &&
           placement_check(config, layout, err) &&
           segments_resolve(arena, options, config, layout->pipeline, segments, err);
}
