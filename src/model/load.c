/* A placed model's weights, from its source or fresh. */
#include "base/log.h"
#include "model/checksums.h"
#include "model/lora/lora.h"
#include "model/spellings.h"

WeightMap model_source_map(Arena *arena, const Model *model) {
    if (model->source.origin_names) return origin_map(arena, model->source.origin, model->config, model->params);
    return map_megatron_files(arena, model->params, &model->source.weights);
}

static bool check_unused(Arena *arena, const Model *model, const WeightMap *map, Error *err) {
    const ModelSource *source = &model->source;
    if (source->origin_names) return origin_check_unused(arena, source->origin, map, err);
    const TensorSet used = map_tensors(arena, map);
    for (int64_t i = 0; i < source->weights.count; i++) {
        const StoredTensor *tensor = &source->weights.items[i];
        if (tensor_set_find(&used, tensor->name) || strstr(tensor->name, "_extra_state")) continue;
        return user_error(err, "%s has the tensor %s, for which the model has no place.", tensor->file, tensor->name);
    }
    return true;
}

bool model_check_weights(const Model *model, Error *err) {
    if (model->source.weights.count == 0) return true;
    Arena *arena = arena_new();
    const WeightMap map = model_source_map(arena, model);
    const bool ok =
        map_check(&map, &model->source.weights, model->source.path, err) && check_unused(arena, model, &map, err);
    arena_free(arena);
    return ok;
}

static bool load_base_weights(Model *model, Error *err) {
    ParamStore *params = model->params;
    if (model->source.weights.count == 0) {
        if (model->source.path) log_info("%s has no weights: starting from fresh ones.", model->source.path);
        for (int64_t i = 0; i < params->list.count; i++) {
            Param *param = params->list.items[i];
            if (!param->is_adapter) param_initialise(params, param, model->weights_seed, model->config->init);
        }
        return model->device->wait(model->device, err);
    }
    Arena *arena = arena_new();
    const WeightMap map = model_source_map(arena, model);
    const bool ok = map_load(params, &map, ARRAY_MASTER, &model->source.weights, model->source.path, err) &&
                    check_unused(arena, model, &map, err);
    arena_free(arena);
    return ok;
}

/* Not source.directory, which is the tokenizer's and so may be an adapter's. */
static bool verify_weights(const Model *model, Error *err) {
    if (model->source.weights.count == 0) return true;
    const char *path = model->source.path;
    const char *directory = path_is_directory(path) ? path : path_parent(model->arena, path);
    return checksums_verify_model(mesh_group(model->mesh, AXES_ALL), directory, err);
}

bool model_load_weights(Model *model, Error *err) {
    return verify_weights(model, err) && load_base_weights(model, err) &&
           (!model->lora || lora_load_weights(model, err));
}
