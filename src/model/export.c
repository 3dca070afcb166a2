#include "model/export.h"

#include "base/log.h"
#include "model/end_tokens.h"
#include "model/lora/lora.h"
#include "model/shared_output.h"
#include "model/source_types.h"
#include "options/table.h"

static bool save_tokenizer(const Model *model, const char *directory, Error *err) {
    return on_first_rank(model->mesh, model_save_tokenizer(model, directory, err), err);
}

Json *model_own_config(Arena *arena, const Model *model) {
    Json *config = json_owned(arena, json_object_new_object());
    json_set_text(config, "model_type", "braid");
    json_set_int(config, "format_version", BRAID_FORMAT_VERSION);
    json_object_object_add(config, "options", json_object_get(model->config->description));
    return config;
}

static bool save_as_braid(Arena *arena, Model *model, const char *directory, Error *err) {
    Json *config = model_own_config(arena, model);
    const WeightMap map = map_megatron(arena, model->params);
    return on_first_rank(model->mesh, json_write_file(path_join(arena, directory, "config.json"), config, err), err) &&
           save_tokenizer(model, directory, err) &&
           map_save(model->params, &map, ARRAY_MASTER, NULL, path_join(arena, directory, "model.safetensors"), err);
}

bool model_save(Model *model, const char *directory, Error *err) {
    if (model->lora) return lora_save(model, directory, err);
    Arena *arena = arena_new();
    const Origin *origin = model->source.origin;
    bool ok = save_as_braid(arena, model, directory, err);
    if (ok && origin) {
        const WeightMap map = origin_map(arena, origin, model->config, model->params);
        ok = on_first_rank(model->mesh, origin_save(origin, &map, path_join(arena, directory, "origin"), err), err);
    }
    arena_free(arena);
    return ok;
}

/* The options in which two models may differ and yet compute the same function. Ends with NULL. */
static StringList harmless_options(Arena *arena, const ModelConfig *model) {
    /* A gain can be centred anew, and mscale acts through yarn-attention-factor. */
    StringList names = words_of(arena, "apply-layernorm-1p linear-plain-out-norm mscale");
    if (!model->learned_positions && !pattern_has_any(model->pattern, &model->mtp, "*")) {
        LIST_PUSH(arena, names, "position-embedding-type");
    }
    const OptionTable table = option_table(arena);
    for (int64_t i = 0; i < table.count; i++) {
        if (!(table.items[i].traits & TRAIT_SHAPE)) LIST_PUSH(arena, names, table.items[i].name);
    }
    LIST_PUSH(arena, names, NULL);
    return names;
}

/* The model that the files describe, if it computes the same function as `model`; else NULL. */
static const ModelConfig *twin_in_family(Arena *arena, const FamilyFiles *files, const ModelConfig *model) {
    Error unfit;
    const Options *options = family_read_config(arena, files, &unfit);
    const ModelConfig *twin = options ? model_config_resolve(arena, options, 0, &unfit) : NULL;
    if (!twin || twin->learned_positions != model->learned_positions) return NULL;
    const StringList harmless = harmless_options(arena, model);
    return description_difference(model->description, twin->description, harmless.items) ? NULL : twin;
}

/* A gain starts at 1, or at 0 if it is zero-centred; so the starts of a parameter and its twin tell the shift. */
static void recentre_gains(Arena *arena, const Model *model, const ModelConfig *twin, WeightMap *map) {
    ParamStore *twins = params_new(arena, model->device, DTYPE_F32);
    stack_declare(twins, twin);
    for (int64_t i = 0; i < map->count; i++) {
        const Param *own = map->items[i].pieces.items[0].param;
        const Param *other = params_find(twins, own->name);
        map->items[i].shift = (float)((other->spec.init == INIT_ONES) - (own->spec.init == INIT_ONES));
    }
}

static bool save_as_origin(Arena *arena, Model *model, const Origin *origin, const WeightMap *map,
                           const char *directory, Error *err) {
    const TensorSet carried = origin_carried(arena, origin, map);
    return on_first_rank(model->mesh, origin_write_files(origin, directory, err), err) &&
           save_tokenizer(model, directory, err) &&
           map_save(model->params, map, ARRAY_MASTER, &carried, path_join(arena, directory, "model.safetensors"), err);
}

static void add_token_ids(const Model *model, Json *config) {
    const int32_t end = model->tokenizer ? tokenizer_end_token(model->tokenizer) : -1;
    json_set_text(config, "dtype", dtype_name(DTYPE_F32));
    json_object_object_add(config, "bos_token_id", NULL);
    json_object_object_add(config, "pad_token_id", NULL);
    json_object_object_add(config, "eos_token_id", end >= 0 ? json_object_new_int(end) : NULL);
}

const Origin *model_export_origin(Arena *arena, const Model *model) {
    if (model->source.origin) return model->source.origin;
    for (const Family *const *family = families; *family; family++) {
        const Origin origin = {{*family, family_write_config(arena, *family, model->config)}};
        if (twin_in_family(arena, &origin.files, model->config)) return arena_copy(arena, &origin, sizeof origin);
    }
    return NULL;
}

/* Megatron's weights keep their dtypes, as an origin's do. A gain that is centred anew needs every bit. */
static void keep_source_types(Arena *arena, const Model *model, WeightMap *map, Json *config) {
    const Json *types = source_types(arena, model);
    for (int64_t i = 0; i < map->count; i++) {
        if (map->items[i].shift == 0) map->items[i].stored.type = source_type(types, &map->items[i]);
    }
    const DType dtype = stored_known_dtype(usual_source_type(types));
    json_set_text(config, "dtype", dtype_name(dtype));
}

static bool write_export(Arena *arena, Model *model, const char *directory, Error *err) {
    const Origin *origin = model_export_origin(arena, model);
    if (!origin) {
        log_info("The model fits no Hugging Face family, so its model_type is \"braid\".");
        return save_as_braid(arena, model, directory, err);
    }
    WeightMap map = origin_map(arena, origin, model->config, model->params);
    if (!model->source.origin) {
        recentre_gains(arena, model, twin_in_family(arena, &origin->files, model->config), &map);
        add_token_ids(model, origin->files.config);
        if (model->source.megatron) keep_source_types(arena, model, &map, origin->files.config);
    }
    for (int64_t i = 0; i < map.count && model->lora && model->source.origin_names; i++) {
        MappedTensor *tensor = &map.items[i];
        if (!tensor->is_copy) tensor->frozen_values = tensor_set_find(&model->source.weights, tensor->stored.name);
    }
    return save_as_origin(arena, model, origin, &map, directory, err);
}

static bool fill_export(void *model, const char *directory, Error *err) {
    Arena *arena = arena_new();
    const bool ok = write_export(arena, model, directory, err);
    arena_free(arena);
    return ok;
}

bool model_export(Model *model, const char *directory, Error *err) {
    return shared_directory_write(model->mesh, directory, fill_export, model, err);
}

static bool fill_adapter(void *model, const char *directory, Error *err) {
    return lora_save(model, directory, err);
}

bool model_export_adapter(Model *model, const char *directory, Error *err) {
    if (!shared_directory_write(model->mesh, directory, fill_adapter, model, err)) return false;
    log_info("The adapter is in %s.", directory);
    return true;
}

bool model_export_run(Model *model, const char *run_directory, Error *err) {
    const char *directory = path_join(model->arena, run_directory, "hf");
    if (model->lora && !model_export_adapter(model, path_join(model->arena, run_directory, "adapter"), err))
        return false;
    if (!model_export(model, directory, err)) return false;
    log_info("The model is in %s.", directory);
    return true;
}

bool model_save_gradients(Model *model, const char *path, Error *err) {
    if (model->lora) return lora_save_array(model, ARRAY_GRADIENT, path, err);
    Arena *arena = arena_new();
    const WeightMap stored = model_source_map(arena, model);
    WeightMap map = {0};
    for (int64_t i = 0; i < stored.count; i++) {
        MappedTensor tensor = stored.items[i];
        tensor.stored.type = stored_type(DTYPE_F32);
        const Param *param = tensor.pieces.items[0].param;
        if (!tensor.is_copy && !name_is_in_mtp(param->name)) LIST_PUSH(arena, map, tensor);
    }
    const bool ok = map_save(model->params, &map, ARRAY_GRADIENT, NULL, path, err);
    arena_free(arena);
    return ok;
}
