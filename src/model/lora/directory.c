/* Adapter directories, and the models under them. */
#include "model/checksums.h"
#include "model/end_tokens.h"
#include "model/export.h"
#include "model/lora/adapters.h"
#include "model/shared_output.h"

bool is_adapter_directory(Arena *arena, const char *path) {
    return path_exists(path_join(arena, path, PEFT_CONFIG_FILE));
}

/* A hub name stays one. A path must hold from any directory, and name one checkpoint of a run for good. */
static const char *lasting_name(Arena *arena, const char *name, const ModelSource *source) {
    return path_exists(name) ? path_real(arena, source->path) : arena_strdup(arena, name);
}

static bool read_tensors(Arena *arena, const char *directory, TensorSet *tensors, Error *err) {
    const char *file = path_join(arena, directory, PEFT_WEIGHTS_FILE);
    if (path_exists(file)) return safetensors_read(arena, file, tensors, err);
    return user_error(err, "%s has no " PEFT_WEIGHTS_FILE ".\nSave the adapter as safetensors.", directory);
}

/* What only braid's own adapters know of their base: its flags, and how fresh weights were drawn. */
static bool read_base_file(Model *model, const char *file, Error *err) {
    ModelSource described;
    if (!model_source_open(model->arena, file, HUB_SMALL_FILES, &described, err)) return false;
    if (!model->source.options || model->source.weights.count == 0) model->source.options = described.options;
    int64_t seed;
    const Json *json = json_read_object(model->arena, file, err);
    if (!json) return false;
    if (!json_as_int(json_get(json, "seed"), &seed)) return user_error(err, "%s: seed must be an integer.", file);
    model->weights_seed = (uint64_t)seed;
    return true;
}

static bool open_base(Model *model, const Options *options, HubFiles files, Error *err) {
    Arena *arena = model->arena;
    Lora *lora = model->lora;
    const char *name = options_text(options, "base-model"), *file = path_join(arena, lora->directory, LORA_BASE_FILE);
    if (!name) name = json_get_string(lora->config, "base_model_name_or_path");
    if (name && !*name) name = NULL;
    if (!name && !path_exists(file)) {
        return user_error(err, "%s names no base_model_name_or_path.\nPass --base-model.", lora->directory);
    }
    if (name && !model_source_open(arena, name, files, &model->source, err))
        return error_context(err, "the model under the adapter %s, which --base-model can name", lora->directory);
    if (name) lora->base_name = lasting_name(arena, name, &model->source);
    if (!name) model->source.path = file;
    if (path_exists(path_join(arena, lora->directory, "tokenizer.json"))) {
        model->source.directory = lora->directory;
        lora->own_tokenizer = true;
    }
    return !path_exists(file) || read_base_file(model, file, err);
}

static bool open_adapter(Model *model, const Options *options, const char *directory, HubFiles files, Error *err) {
    Lora *lora = model->lora;
    const char *config = path_join(model->arena, directory, PEFT_CONFIG_FILE);
    lora->directory = directory;
    lora->config = json_read_object(model->arena, config, err);
    if (!lora->config) return false;
    if (!peft_config_check(lora->config, err)) return error_context(err, "%s", config);
    if (!read_tensors(model->arena, directory, &lora->tensors, err) || !open_base(model, options, files, err))
        return false;
    model->source.adapter = lora->tensors;
    return true;
}

bool lora_open_source(Model *model, const Options *options, const char *name, HubFiles files, Error *err) {
    Arena *arena = model->arena;
    const char *path = name ? hub_resolve(arena, name, files, err) : NULL, *latest = NULL;
    if (name && !path) return error_context(err, "--model");
    if (name && !latest_checkpoint(arena, path, &latest, err)) return false;
    const char *directory = latest ? latest : path;
    const bool is_adapter = name && is_adapter_directory(arena, directory);
    if (is_adapter || options_int(options, "lora-rank") > 0) {
        model->lora = ARENA_NEW(arena, Lora);
        model->lora->own_tokenizer = !name || tokenizer_is_named(options) || options_has(options, "chat-template");
    }
    if (is_adapter) return open_adapter(model, options, directory, files, err);
    if (options_has(options, "base-model"))
        return user_error(err, "--base-model is for a --model that is an adapter.\nLeave it out.");
    if (name && !model_source_open(arena, path, files, &model->source, err)) return false;
    if (name && model->lora) model->lora->base_name = lasting_name(arena, name, &model->source);
    return true;
}

bool lora_load_weights(Model *model, Error *err) {
    ParamStore *params = model->params;
    for (int64_t i = 0; i < params->list.count; i++) {
        Param *param = params->list.items[i];
        if (param->is_adapter) param_initialise(params, param, model->seed, model->config->init);
    }
    const Lora *lora = model->lora;
    if (!lora->directory) return model->device->wait(model->device, err);
    if (!checksums_verify_model(mesh_group(model->mesh, AXES_ALL), lora->directory, err)) return false;
    return peft_tensors_load(model, &lora->tensors, path_join(model->arena, lora->directory, PEFT_WEIGHTS_FILE), err);
}

bool lora_restore(Model *model, const char *directory, Error *err) {
    Arena *arena = arena_new();
    TensorSet tensors = {0};
    const bool ok = read_tensors(arena, directory, &tensors, err) &&
                    peft_tensors_load(model, &tensors, path_join(arena, directory, PEFT_WEIGHTS_FILE), err);
    arena_free(arena);
    return ok;
}

static bool save_small_files(Arena *arena, const Model *model, const char *directory, Error *err) {
    Json *base = model_own_config(arena, model);
    json_set_int(base, "seed", (int64_t)model->weights_seed);
    return json_write_file(path_join(arena, directory, PEFT_CONFIG_FILE), peft_config_of(arena, model->lora), err) &&
           json_write_file(path_join(arena, directory, LORA_BASE_FILE), base, err) &&
           (!model->lora->own_tokenizer || model_save_tokenizer(model, directory, err));
}

bool lora_save(Model *model, const char *directory, Error *err) {
    Arena *arena = arena_new();
    const bool ok = on_first_rank(model->mesh, save_small_files(arena, model, directory, err), err) &&
                    lora_save_array(model, ARRAY_MASTER, path_join(arena, directory, PEFT_WEIGHTS_FILE), err);
    arena_free(arena);
    return ok;
}
