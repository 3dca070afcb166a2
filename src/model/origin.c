#include "model/origin.h"

static const char dtypes_file[] = "braid-dtypes.json", carried_file[] = "carried.safetensors";

static const char *decoder_prefix(const Origin *origin) {
    const char *wrapped = origin->family->wrapped_prefix;
    if (!wrapped) return origin->family->prefix;
    bool found = origin->tensors.count == 0 && json_get(origin->config, "text_config");
    for (int64_t i = 0; i < origin->tensors.count; i++)
        found |= text_starts_with(origin->tensors.items[i].name, wrapped);
    return found ? wrapped : origin->family->prefix;
}

/* For a config.json that came without weights. */
static DType stated_dtype(const Json *config) {
    const Json *text_config = json_get(config, "text_config");
    const char *name = json_get_string(config, json_get(config, "dtype") ? "dtype" : "torch_dtype");
    if (!name) return text_config ? stated_dtype(text_config) : DTYPE_F32;
    if (strcmp(name, dtype_name(DTYPE_BF16)) == 0) return DTYPE_BF16;
    return strcmp(name, dtype_name(DTYPE_F16)) == 0 ? DTYPE_F16 : DTYPE_F32;
}

WeightMap origin_map(Arena *arena, const Origin *origin, const ModelConfig *config, const ParamStore *store) {
    const WeightMap all = family_map(arena, origin->family, decoder_prefix(origin), config, store);
    WeightMap map = {0};
    for (int64_t i = 0; i < all.count; i++) {
        MappedTensor tensor = all.items[i];
        const StoredTensor *found = tensor_set_find(&origin->tensors, tensor.stored.name);
        if (tensor.is_copy && !found) continue;
        const ParamSpec *spec = &tensor.pieces.items[0].param->spec;
        const bool is_table = spec->index_limit > 0;
        DType dtype = spec->fp32 ? DTYPE_F32 : stated_dtype(origin->config);
        if (is_table) dtype = DTYPE_I64;
        DType stored;
        if (found && stored_dtype(found->type, &stored) && (is_table ? stored == DTYPE_I32 : stored <= DTYPE_F16))
            dtype = stored;
        tensor.stored.type = stored_type(dtype);
        LIST_PUSH(arena, map, tensor);
    }
    return map;
}

TensorSet origin_carried(Arena *arena, const Origin *origin, const WeightMap *map) {
    const TensorSet made = map_tensors(arena, map);
    TensorSet carried = {0};
    for (int64_t i = 0; i < origin->tensors.count; i++) {
        const StoredTensor *tensor = &origin->tensors.items[i];
        if (tensor->data && !tensor_set_find(&made, tensor->name)) LIST_PUSH(arena, carried, *tensor);
    }
    return carried;
}

bool origin_check_unused(Arena *arena, const Origin *origin, const ModelConfig *config, const WeightMap *map,
                         Error *err) {
    const char *layers = arena_printf(arena, "%slayers.", decoder_prefix(origin));
    const TensorSet carried = origin_carried(arena, origin, map);
    for (int64_t i = 0; i < carried.count; i++) {
        const StoredTensor *tensor = &carried.items[i];
        if (!text_starts_with(tensor->name, layers) || text_ends_with(tensor->name, "rotary_emb.inv_freq")) continue;
        return user_error(err, "%s has the tensor %s, for which config.json's model has no place.", tensor->file,
                          tensor->name);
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
    const bool ok = origin->directory
                        ? copy_small_files(arena, origin->directory, directory, err)
                        : json_write_file(path_join(arena, directory, "config.json"), origin->config, err);
    arena_free(arena);
    return ok;
}

bool origin_save(const Origin *origin, const WeightMap *map, const char *directory, Error *err) {
    Arena *arena = arena_new();
    Json *dtypes = json_owned(arena, json_object_new_object());
    for (int64_t i = 0; i < map->count; i++) {
        json_object_object_add(dtypes, map->items[i].stored.name, json_object_new_string(map->items[i].stored.type));
    }
    const TensorSet carried = origin_carried(arena, origin, map);
    const bool ok = directory_create(directory, err) && origin_write_files(origin, directory, err) &&
                    json_write_file(path_join(arena, directory, dtypes_file), dtypes, err) &&
                    safetensors_write(path_join(arena, directory, carried_file), &carried, NULL, NULL, err);
    arena_free(arena);
    return ok;
}

Origin *origin_load(Arena *arena, const char *directory, Error *err) {
    Origin *origin = ARENA_NEW(arena, Origin);
    origin->directory = directory;
    origin->config = json_read_object(arena, path_join(arena, directory, "config.json"), err);
    origin->family = origin->config ? family_of_config(arena, origin->config, err) : NULL;
    Json *dtypes = origin->family ? json_read_object(arena, path_join(arena, directory, dtypes_file), err) : NULL;
    if (!dtypes || !safetensors_read(arena, path_join(arena, directory, carried_file), &origin->tensors, err))
        return NULL;
    json_object_object_foreach(dtypes, name, type) {
        if (type) LIST_PUSH(arena, origin->tensors, (StoredTensor){.name = name, .type = json_object_get_string(type)});
    }
    tensor_set_sort(&origin->tensors);
    return origin;
}
