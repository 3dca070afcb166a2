#include "model/placement.h"

#include <stdlib.h>

bool config_has_experts(const ModelConfig *config) {
    return pattern_has_any(config->pattern, &config->mtp, "E");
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

/* The units are the layers, in the configuration's order, and then these. */
enum { UNIT_WORDS, UNIT_POSITIONS, UNIT_HEAD, UNIT_FINAL, UNIT_FIRST_MTP };

static int unit_of(const ModelConfig *config, const char *name) {
    if (text_starts_with(name, DECODER_PREFIX)) return (int)strtol(name + strlen(DECODER_PREFIX), NULL, 10);
    for (int i = config->layer_count; i < config->stored_layer_count; i++) {
        const char *layer = config->layers[i].place.name;
        if (text_starts_with(name, layer) && name[strlen(layer)] == '.') return i;
    }
    int other = UNIT_FINAL;
    if (text_starts_with(name, "embedding.")) other = strstr(name, "word_embeddings") ? UNIT_WORDS : UNIT_POSITIONS;
    if (text_starts_with(name, "output_layer.")) other = UNIT_HEAD;
    if (name_is_in_mtp(name)) other = UNIT_FIRST_MTP + (int)strtol(name + strlen(MTP_PREFIX), NULL, 10);
    return config->stored_layer_count + other;
}

void placement_assign_params(const Segments *segments, const ModelConfig *config, ParamStore *store) {
    const Group *stages = mesh_group(store->mesh, AXIS_PIPELINE);
    for (int64_t i = 0; i < store->list.count; i++) {
        Param *param = store->list.items[i];
        param->unit = unit_of(config, param->name);
        const int other = param->unit - config->stored_layer_count;
        int segment = 0;
        while (segment + 1 < segments->count && segments->starts[segment + 1] <= param->unit) segment++;
        if (other == UNIT_WORDS || other == UNIT_POSITIONS) segment = 0;
        param->at_both_ends = other == UNIT_WORDS && stages->size > 1 && (config->tied_head || config->mtp.depths > 0);
        param->elsewhere =
            segment % stages->size != stages->rank && !(param->at_both_ends && stages->rank == stages->size - 1);
    }
}
