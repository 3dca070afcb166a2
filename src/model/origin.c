#include "model/origin.h"

#include "formats/quantised.h"
#include "model/shared_output.h"

static const char dtypes_file[] = "braid-dtypes.json", carried_file[] = "carried.safetensors";

static bool read_block_shape(const Json *quantisation, BlockShape *block, Error *err) {
    const char *method = json_get_string(quantisation, "quant_method");
    if (!method || strcmp(method, "fp8") != 0) {
        return user_error(err,
                          "quantization_config has the quant_method %s, but braid reads only fp8.\n"
                          "Use the model's unquantised weights.",
                          method ? method : "null");
    }
    Json *sizes = json_get(quantisation, "weight_block_size");
    if (!sizes) return true;
    const bool ok = json_length(sizes) == 2 && json_as_int(json_object_array_get_idx(sizes, 0), &block->rows) &&
                    json_as_int(json_object_array_get_idx(sizes, 1), &block->columns) &&
                    min_i64(block->rows, block->columns) > 0 && max_i64(block->rows, block->columns) <= INT32_MAX;
    return ok || user_error(err, "weight_block_size is %s, but must be two sizes, as in [128, 128].", json_line(sizes));
}

bool origin_read_quantisation(Arena *arena, Origin *origin, Error *err) {
    Json *configs[] = {json_get(origin->files.config, "text_config"), origin->files.config};
    BlockShape block = {0};
    for (size_t i = 0; i < COUNT(configs); i++) {
        const Json *quantisation = json_get(configs[i], "quantization_config");
        if (!quantisation) continue;
        if (!read_block_shape(quantisation, &block, err)) return false;
        json_object_object_del(configs[i], "quantization_config");
        json_object_object_del(configs[i], "expert_dtype");
        origin->config_changed = true;
    }
    return tensor_set_attach_scales(arena, &origin->files.tensors, block, err);
}

/* For a config.json that came without weights. */
static DType stated_dtype(const Json *config) {
    const Json *text_config = json_get(config, "text_config");
    const char *name = json_get_string(config, json_get(config, "dtype") ? "dtype" : "torch_dtype");
    if (!name) return text_config ? stated_dtype(text_config) : DTYPE_F32;
    if (strcmp(name, dtype_name(DTYPE_BF16)) == 0) return DTYPE_BF16;
    return strcmp(name, dtype_name(DTYPE_F16)) == 0 ? DTYPE_F16 : DTYPE_F32;
}

static DType saved_dtype(const Origin *origin, const MappedTensor *tensor) {
    const StoredTensor *found = tensor_set_find(&origin->files.tensors, tensor->stored.name);
    const ParamSpec *spec = &tensor->pieces.items[0].param->spec;
    if (found && found->scales) return DTYPE_BF16;
    DType stored;
    if (spec->index_limit > 0)
        return found && stored_dtype(found->type, &stored) && stored == DTYPE_I32 ? DTYPE_I32 : DTYPE_I64;
    if (found && stored_float_dtype(found->type, &stored)) return stored;
    return spec->fp32 ? DTYPE_F32 : stated_dtype(origin->files.config);
}

WeightMap origin_map(Arena *arena, const Origin *origin, const ModelConfig *config, const ParamStore *store) {
    const WeightMap map = family_map(arena, &origin->files, config, store);
    for (int64_t i = 0; i < map.count; i++) map.items[i].stored.type = stored_type(saved_dtype(origin, &map.items[i]));
    return map;
}

static TensorSet unmapped_tensors(Arena *arena, const Origin *origin, const WeightMap *map) {
    const TensorSet made = map_tensors(arena, map);
    TensorSet others = {0};
    for (int64_t i = 0; i < origin->files.tensors.count; i++) {
        const StoredTensor *tensor = &origin->files.tensors.items[i];
        if (tensor->data && !tensor_set_find(&made, tensor->name)) LIST_PUSH(arena, others, *tensor);
    }
    return others;
}

TensorSet origin_carried(Arena *arena, const Origin *origin, const WeightMap *map) {
    const TensorSet carried = unmapped_tensors(arena, origin, map);
    for (int64_t i = 0; i < carried.count; i++) {
        if (carried.items[i].scales) carried.items[i] = stored_dequantised(arena, &carried.items[i]);
    }
    return carried;
}

bool origin_check_unused(Arena *arena, const Origin *origin, const WeightMap *map, Error *err) {
    const StringList stems = family_layer_stems(arena, &origin->files);
    const TensorSet others = unmapped_tensors(arena, origin, map);
    for (int64_t i = 0; i < others.count; i++) {
        const StoredTensor *tensor = &others.items[i];
        if (stored_count(tensor) == 0 || text_ends_with(tensor->name, "rotary_emb.inv_freq")) continue;
        for (int64_t s = 0; s < stems.count; s++) {
            if (!text_starts_with(tensor->name, stems.items[s])) continue;
            return user_error(err, "%s has the tensor %s, for which config.json's model has no place.", tensor->file,
                              tensor->name);
        }
    }
    return true;
}

/* Configuration, tokenizer, templates, cards and licences; not weights, their indexes, or another trainer's state. */
static bool is_small_file(const char *name) {
    static const char *const endings[] = {".json", ".txt", ".jinja", ".model", ".tiktoken", ".md", ".py", "LICENSE"};
    if (name[0] == '.' || text_ends_with(name, ".index.json") || strcmp(name, dtypes_file) == 0) return false;
    for (size_t i = 0; i < COUNT(endings); i++) {
        if (text_ends_with(name, endings[i])) return true;
    }
    return false;
}

static bool copy_small_files(Arena *arena, const char *from, const char *to, Error *err) {
    StringList names;
    if (!directory_list(arena, from, &names, err)) return false;
    for (int64_t i = 0; i < names.count; i++) {
        const char *source = path_join(arena, from, names.items[i]);
        if (!is_small_file(names.items[i]) || path_is_directory(source)) continue;
        Bytes bytes;
        if (!file_map(arena, source, &bytes, err)) return false;
        if (!file_write(path_join(arena, to, names.items[i]), bytes.data, bytes.size, err)) return false;
    }
    return true;
}

bool origin_write_files(const Origin *origin, const char *directory, Error *err) {
    Arena *arena = arena_new();
    bool ok = !origin->directory || copy_small_files(arena, origin->directory, directory, err);
    if (ok && (!origin->directory || origin->config_changed)) {
        ok = json_write_file(path_join(arena, directory, "config.json"), origin->files.config, err);
    }
    arena_free(arena);
    return ok;
}

bool origin_save(const Origin *origin, const WeightMap *map, const char *directory, Error *err) {
    Arena *arena = arena_new();
    Json *dtypes = json_owned(arena, json_object_new_object());
    for (int64_t i = 0; i < map->count; i++) {
        json_set_text(dtypes, map->items[i].stored.name, map->items[i].stored.type);
    }
    const TensorSet carried = origin_carried(arena, origin, map);
    const bool ok = directory_create(directory, err) && origin_write_files(origin, directory, err) &&
                    json_write_file(path_join(arena, directory, dtypes_file), dtypes, err) &&
                    shared_tensors_write(mesh_alone(arena, NULL), path_join(arena, directory, carried_file), &carried,
                                         NULL, NULL, err);
    arena_free(arena);
    return ok;
}

Origin *origin_load(Arena *arena, const char *directory, Error *err) {
    Origin *origin = ARENA_NEW(arena, Origin);
    FamilyFiles *files = &origin->files;
    origin->directory = directory;
    files->config = json_read_object(arena, path_join(arena, directory, "config.json"), err);
    files->family = files->config ? family_of_config(arena, files->config, err) : NULL;
    Json *dtypes = files->family ? json_read_object(arena, path_join(arena, directory, dtypes_file), err) : NULL;
    if (!dtypes || !safetensors_read(arena, path_join(arena, directory, carried_file), &files->tensors, err))
        return NULL;
    json_object_object_foreach(dtypes, name, type) {
        if (type) LIST_PUSH(arena, files->tensors, (StoredTensor){.name = name, .type = json_object_get_string(type)});
    }
    tensor_set_sort(&files->tensors);
    return origin;
}
