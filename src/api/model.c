/* Opening and exporting a model, and what all calls on one share. */
#include "api/api.h"
#include "model/export.h"

static const Command api_commands = COMMAND_TRAIN | COMMAND_GENERATE | COMMAND_RL;

/* Under these, a rank's work would depend on how much the others were given, or its results would lie elsewhere. */
static bool check_layout(const Options *options, Error *err) {
    static const char *const sizes[] = {"pipeline-model-parallel-size", "expert-model-parallel-size"};
    for (size_t i = 0; i < COUNT(sizes); i++) {
        if (options_int(options, sizes[i]) <= 1) continue;
        return user_error(err, "--%s is for whole runs. A loop of your own may have data, tensor and context ranks.",
                          sizes[i]);
    }
    return true;
}

static bool load(braid_model *handle, const char *const *flags, int count, bool trainable, Error *err) {
    handle->options = options_new(handle->arena);
    if (!api_start(handle->options, api_commands, flags, count, err) || !check_layout(handle->options, err))
        return false;
    handle->model = model_load(handle->arena, handle->options, trainable ? NEED_OPTIMISER : NEED_WEIGHTS, err);
    if (!handle->model || !trainable) return handle->model != NULL;
    if (options_switch(handle->options, "qk-clip") || options_has(handle->options, "decoupled-lr")) {
        return user_error(err, "--qk-clip and --decoupled-lr act in whole runs, and not in braid_step.");
    }
    if (options_switch(handle->options, "enable-mtp-training"))
        return user_error(err, "--enable-mtp-training acts in braid rl. A loop of your own leaves MTP as it is.");
    handle->optimiser =
        optimiser_new(handle->arena, handle->model->params, handle->model->workspace, handle->options, err);
    return handle->optimiser != NULL;
}

braid_model *braid_open(const char *const *flags, int count, bool trainable, braid_error *error) {
    Error err;
    Arena *arena = arena_new();
    braid_model *handle = ARENA_NEW(arena, braid_model);
    handle->arena = arena;
    if (api_result(load(handle, flags, count, trainable, &err), &err, error)) return handle;
    braid_close(handle);
    return NULL;
}

void braid_close(braid_model *model) {
    if (!model) return;
    arena_free(model->results);
    arena_free(model->batch_memory);
    arena_free(model->arena);
}

int64_t braid_vocabulary_size(const braid_model *model) {
    return model->model->config->vocabulary;
}

braid_route_shape braid_routes(const braid_model *model) {
    const RouteShape shape = model->model->config->routes;
    return (braid_route_shape){shape.layers, shape.top_k};
}

bool braid_export(braid_model *model, const char *directory, braid_error *error) {
    Error err;
    return api_result(directory_check_unused(directory, &err) && model_export(model->model, directory, &err), &err,
                      error);
}

bool braid_export_adapter(braid_model *model, const char *directory, braid_error *error) {
    Error err;
    const bool ok =
        (model->model->lora || user_error(&err, "this model has no adapters.\nOpen it with --lora-rank.")) &&
        directory_check_unused(directory, &err) && model_export_adapter(model->model, directory, &err);
    return api_result(ok, &err, error);
}

bool api_keep_results(braid_model *handle, Arena *results, bool ok, const Error *err, braid_error *error) {
    arena_free(handle->results);
    handle->results = results;
    return api_result(ok, err, error);
}

bool api_is_trainable(const braid_model *handle, Error *err) {
    return handle->optimiser || user_error(err, "this model was not opened as trainable.");
}

Options *api_call_options(Arena *arena, const braid_model *handle, const braid_flags *flags, const char *allowed,
                          const Options **own, Error *err) {
    Options *given = options_new(arena), *merged = options_copy(arena, handle->options);
    if (own) *own = given;
    if (flags && !options_parse(given, api_commands, flags->count, flags->words, err)) return NULL;
    Json *values = json_owned(arena, options_to_json(given, 0));
    json_object_object_foreach(values, name, value) {
        if (!options_given(given, name)) continue;
        if (!words_include(allowed, name)) {
            error_set(err, ERROR_USER, "this call does not take --%s.\nIt takes --%s.", name,
                      words_joined(arena, words_of(arena, allowed), ", --"));
            return NULL;
        }
        if (!options_set_json(merged, name, value, SOURCE_FLAG, err)) return NULL;
    }
    return merged;
}
