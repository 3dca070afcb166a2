#include "model/source.h"

#include <stdlib.h>
#include <xxhash.h>

#include "base/input.h"
#include "formats/quantised.h"

const char *checkpoint_path(Arena *arena, const char *run_directory, int64_t iteration) {
    return path_join(arena, run_directory, arena_printf(arena, "iter_%07lld", (long long)iteration));
}

bool latest_checkpoint(Arena *arena, const char *run_directory, const char **path, Error *err) {
    const char *marker = path_join(arena, run_directory, LATEST_CHECKPOINT_FILE);
    *path = NULL;
    if (!path_exists(marker)) return true;
    Bytes bytes;
    if (!input_text(arena, marker, MAX_TEXT_FILE_BYTES, &bytes, err)) return false;
    char *text = arena_strndup(arena, bytes.data, (size_t)min_i64((int64_t)bytes.size, 64)), *end;
    const bool is_release = text_starts_with(text, RELEASE_FOLDER);
    const long long iteration = strtoll(text, &end, 10);
    if (is_release) end = text + strlen(RELEASE_FOLDER);
    if (end == text || iteration < 0 || end[strspn(end, " \r\n")] != '\0') {
        return user_error(err, "%s must hold the number of an iteration, or the word release.", marker);
    }
    *path =
        is_release ? path_join(arena, run_directory, RELEASE_FOLDER) : checkpoint_path(arena, run_directory, iteration);
    return true;
}

static Options *read_braid_config(Arena *arena, const Json *config, Error *err) {
    int64_t version = 0;
    Json *description = json_get(config, "options");
    if (!json_as_int(json_get(config, "format_version"), &version) ||
        !json_object_is_type(description, json_type_object)) {
        error_set(err, ERROR_USER, "a braid model needs format_version and options.");
        return NULL;
    }
    if (version < 1 || version > BRAID_FORMAT_VERSION) {
        error_set(err, ERROR_USER, "its format_version is %lld, and this braid reads up to %d.\nUse a newer braid.",
                  (long long)version, BRAID_FORMAT_VERSION);
        return NULL;
    }
    return options_of_description(arena, description, err);
}

/* `directory` is NULL for a config.json that is named alone. */
static bool read_origin(Arena *arena, Json *config, const char *directory, ModelSource *source, Error *err) {
    Origin *origin = ARENA_NEW(arena, Origin);
    *origin = (Origin){{family_of_config(arena, config, err), config, source->weights}, directory};
    if (!origin->files.family || !origin_read_quantisation(arena, origin, err)) return false;
    source->origin = origin;
    source->origin_names = true;
    source->weights = origin->files.tensors;
    source->options = family_read_config(arena, &origin->files, err);
    return source->options != NULL;
}

/* After the weights, since they tell whether a model has multi-token prediction. */
static bool read_config(Arena *arena, const char *path, const char *directory, ModelSource *source, Error *err) {
    Json *config = json_read_object(arena, path, err);
    if (!config) return false;
    const char *type = json_get_string(config, "model_type");
    const bool own = type && strcmp(type, "braid") == 0;
    if (own) source->options = read_braid_config(arena, config, err);
    const bool ok = own ? source->options != NULL : read_origin(arena, config, directory, source, err);
    return ok || error_context(err, "%s", path);
}

/* A directory with a config.json and nothing more means fresh weights; one whose weights are unreadable does not. */
static bool check_no_other_weights(Arena *arena, const char *directory, Error *err) {
    static const char *const endings[] = {".safetensors", ".bin", ".pt", ".pth", ".gguf", ".h5", ".msgpack", ".onnx"};
    StringList names;
    if (!directory_list(arena, directory, &names, err)) return false;
    for (int64_t i = 0; i < names.count; i++) {
        for (size_t e = 0; e < COUNT(endings); e++) {
            if (!text_ends_with(names.items[i], endings[e])) continue;
            return user_error(err,
                              "%s has %s, but no model.safetensors or model.safetensors.index.json.\n"
                              "Save it as safetensors, or name its config.json to start from fresh weights.",
                              directory, names.items[i]);
        }
    }
    return true;
}

static bool open_megatron(Arena *arena, ModelSource *source, Error *err) {
    source->megatron = megatron_open(arena, source->path, err);
    if (!source->megatron) return false;
    source->options = source->megatron->options;
    source->weights = source->megatron->weights;
    source->directory = path_join(arena, source->path, MEGATRON_TOKENIZER_FOLDER);
    return true;
}

static bool open_directory(Arena *arena, const char *directory, ModelSource *source, Error *err) {
    const char *latest;
    if (!latest_checkpoint(arena, directory, &latest, err)) return false;
    source->path = source->directory = latest ? latest : directory;
    if (latest && !path_is_directory(latest))
        return user_error(err, "%s/%s names %s, which does not exist.", directory, LATEST_CHECKPOINT_FILE, latest);
    if (megatron_format(arena, source->path) != MEGATRON_NONE) return open_megatron(arena, source, err);
    const char *config = path_join(arena, source->directory, "config.json");
    if (!path_exists(config)) {
        return user_error(
            err,
            "%s has no config.json, so it is neither a Hugging Face model nor a checkpoint of braid's or Megatron's.",
            source->directory);
    }
    if (!safetensors_read_directory(arena, source->directory, &source->weights, err) ||
        !read_config(arena, config, source->directory, source, err)) {
        return false;
    }
    if (source->weights.count == 0 && !check_no_other_weights(arena, source->directory, err)) return false;

    const char *kept_origin = path_join(arena, source->directory, "origin");
    if (source->origin || !path_is_directory(kept_origin)) return true;
    source->origin = origin_load(arena, kept_origin, err);
    return source->origin != NULL;
}

bool model_source_open(Arena *arena, const char *name, HubFiles files, ModelSource *source, Error *err) {
    const char *path = hub_resolve(arena, name, files, err);
    if (!path) return error_context(err, "--model");
    *source = (ModelSource){.path = path};
    if (path_is_directory(path)) return open_directory(arena, path, source, err);

    source->directory = path_parent(arena, path);
    if (path_has_extension(path, ".json")) return read_config(arena, path, NULL, source, err);
    return safetensors_read(arena, path, &source->weights, err) &&
           (source->weights.count > 0 || user_error(err, "%s has no tensors.", path));
}

static uint64_t hash_samples(const TensorSet *tensors, uint64_t hash) {
    enum { SAMPLED_BYTES = 4096 };
    for (int64_t i = 0; i < tensors->count; i++) {
        const StoredTensor *tensor = &tensors->items[i];
        float sample[SAMPLED_BYTES / sizeof(float)] = {0};
        DType dtype;
        if (tensor->blocks && stored_dtype(tensor->type, &dtype) && dtype != DTYPE_U8)
            stored_floats(tensor, 0, min_i64(stored_count(tensor), COUNT(sample)), sample);
        hash = XXH3_64bits_withSeed(tensor->blocks ? sample : tensor->data,
                                    (size_t)min_i64((int64_t)stored_bytes(tensor), SAMPLED_BYTES), hash);
    }
    return hash;
}

uint64_t model_source_fingerprint(const ModelSource *source) {
    return hash_samples(&source->adapter, hash_samples(&source->weights, 0));
}
