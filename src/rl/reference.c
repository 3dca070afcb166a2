#include "rl/reference.h"

#include "graph/buckets.h"

static const char *starting_model(const Run *run) {
    return run->starts.loaded ? options_text(run->options, "model") : run->starts.model;
}

static const char *saved_reference(Arena *arena, const Run *run) {
    const Checkpoint *resumed = starts_resumed(&run->starts);
    const char *path = resumed ? path_join(arena, resumed->path, CHECKPOINT_REFERENCE) : NULL;
    return path && path_exists(path) ? path : NULL;
}

/* A twin takes the model's very configuration, so that its weights lie in memory as the model's do. */
static bool match_model(const Run *run, Model *reference, Error *err) {
    const ModelConfig *config = run->model->config;
    if (reference->config->vocabulary != config->vocabulary) {
        return user_error(err, "it has %lld ids, but the model has %lld.\nGive a reference with the same tokenizer.",
                          (long long)reference->config->vocabulary, (long long)config->vocabulary);
    }
    const char *difference = description_difference(reference->config->description, config->description, NULL);
    if (!difference && !reference->lora == !run->model->lora) reference->config = config;
    return reference->config == config || !options_has(run->options, "ref-update-interval") ||
           user_error(err, "its --%s is not the model's, so --ref-update-interval cannot copy to it.",
                      difference ? difference : "lora-rank");
}

Model *reference_open(Arena *arena, Run *run, Error *err) {
    const char *start = starting_model(run), *named = options_text(run->options, "ref-load");
    const char *saved = saved_reference(arena, run);
    if (!start && !named && !saved && run->starts.loaded) {
        error_set(err, ERROR_USER,
                  "the KL needs the model that the run of --load started from.\nPass it as --ref-load.");
        return NULL;
    }
    const bool is_start = !saved && (!named || (start && strcmp(named, start) == 0));
    const bool is_fixed = is_start && run->model->params->adapted && !options_has(run->options, "ref-update-interval");
    if (is_fixed && run->model->source.adapter.count == 0) return run->model;

    const char *name = named ? named : start;
    Model *reference = model_open(arena, run->options, saved ? saved : name, HUB_WITH_WEIGHTS, err);
    if (is_fixed && reference && reference->source.adapter.count == 0) return run->model; /* --load gave the adapters */
    if (!reference || !match_model(run, reference, err) || !model_place(reference, run->options, false, err)) {
        error_prefix(err, "the reference");
        return NULL;
    }
    if (saved) run->reference = reference;
    return reference;
}

bool reference_load(const Run *run, Model *reference, Error *err) {
    if (reference == run->model) return true;
    return (params_allocate(reference->params, NEED_WEIGHTS, err) && model_load_weights(reference, err)) ||
           error_context(err, "the reference");
}

bool reference_update(Run *run, Model *reference, Error *err) {
    const ParamStore *params = run->model->params;
    Device *device = params->device;
    for (int64_t i = 0; i < params->list.count; i++) {
        const Param *param = params->list.items[i], *twin = params_find(reference->params, param->name);
        const int64_t held = param_held(param, ARRAY_WORKING).count;
        if (!twin || twin->count != param->count || param_held(twin, ARRAY_WORKING).count != held)
            return user_error(err, "--ref-update-interval: the reference has no %s of the model's size.", param->name);
        if (held == 0) continue;
        ticket_await(&param->bucket->weights);
        device->copy(device, twin->arrays[ARRAY_WORKING], param->arrays[ARRAY_WORKING],
                     (size_t)held * dtype_size(param->dtype));
    }
    run->reference = reference;
    return device->wait(device, err);
}
