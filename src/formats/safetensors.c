#include "formats/safetensors.h"

#include "base/input.h"
#include "base/json.h"

enum { MAX_HEADER_BYTES = 100 * 1000 * 1000, WIDEST_ELEMENT = 8 };

/* Returns the count of non-negative integers read, or -1 if `array` is anything else. */
static int read_sizes(const Json *array, int64_t *sizes, int limit) {
    if (!json_object_is_type(array, json_type_array) || json_object_array_length(array) > (size_t)limit) return -1;
    const int count = (int)json_object_array_length(array);
    for (int i = 0; i < count; i++) {
        if (!json_as_int(json_object_array_get_idx(array, (size_t)i), &sizes[i]) || sizes[i] < 0) return -1;
    }
    return count;
}

static bool read_entry(Arena *arena, const Json *entry, Bytes body, StoredTensor *tensor, Error *err) {
    const char *type = json_get_string(entry, "dtype");
    int64_t range[2];
    tensor->rank = read_sizes(json_get(entry, "shape"), tensor->shape, MAX_STORED_RANK);
    if (!type || tensor->rank < 0 || read_sizes(json_get(entry, "data_offsets"), range, 2) != 2) {
        return user_error(err, "it has no valid dtype, shape and data_offsets.");
    }
    int64_t bytes = (int64_t)stored_element_bytes(type), extent = bytes;
    if (bytes == 0) return user_error(err, "its dtype, %s, is not one that braid knows.", type);
    for (int axis = 0; axis < tensor->rank; axis++) {
        /* An empty axis must not hide the size of the others, which are multiplied in other orders too. */
        if (__builtin_mul_overflow(extent, max_i64(tensor->shape[axis], 1), &extent))
            return user_error(err, "its shape is too large.");
        bytes *= tensor->shape[axis];
    }
    if (range[1] - range[0] != bytes) return user_error(err, "its data_offsets do not fit its shape and dtype.");
    if ((uint64_t)range[1] > body.size) {
        return user_error(err, "it ends %lld bytes past the end of the file.\nThe file is cut short: fetch it again.",
                          (long long)(range[1] - (int64_t)body.size));
    }
    tensor->type = arena_strdup(arena, type);
    tensor->data = body.data + range[0];
    return true;
}

static bool read_tensors(Arena *arena, const char *path, Bytes file, TensorSet *set, Error *err) {
    uint64_t length = UINT64_MAX;
    if (file.size >= sizeof length) memcpy(&length, file.data, sizeof length);
    if (length > MAX_HEADER_BYTES || length > file.size - sizeof length) {
        return user_error(err, "this is not a safetensors file, or it is cut short.");
    }
    Json *header = json_owned(arena, json_parse(file.data + sizeof length, length, NULL, err));
    if (!header) return error_context(err, "in the header");
    if (!json_object_is_type(header, json_type_object)) return user_error(err, "its header is not a JSON object.");

    const Bytes body = {file.data + sizeof length + length, file.size - sizeof length - length};
    json_object_object_foreach(header, name, entry) {
        if (strcmp(name, "__metadata__") == 0) continue;
        StoredTensor tensor = {.name = name, .file = path};
        if (!read_entry(arena, entry, body, &tensor, err)) return error_context(err, "tensor %s", name);
        LIST_PUSH(arena, *set, tensor);
    }
    return true;
}

static bool read_file(Arena *arena, const char *path, TensorSet *set, Error *err) {
    Bytes file;
    if (!input_map(arena, path, &file, err)) return false;
    return read_tensors(arena, arena_strdup(arena, path), file, set, err) || error_context(err, "%s", path);
}

static bool sort_distinct(TensorSet *set, Error *err) {
    tensor_set_sort(set);
    for (int64_t i = 1; i < set->count; i++) {
        const StoredTensor *a = &set->items[i - 1], *b = &set->items[i];
        if (strcmp(a->name, b->name) == 0) return user_error(err, "%s and %s both hold %s.", a->file, b->file, a->name);
    }
    return true;
}

bool safetensors_read(Arena *arena, const char *path, TensorSet *set, Error *err) {
    return read_file(arena, path, set, err) && sort_distinct(set, err);
}

static bool read_shards(Arena *arena, const char *directory, const char *index_path, TensorSet *set, Error *err) {
    const Json *index = json_read_object(arena, index_path, err);
    if (!index) return false;
    Json *files = json_get(index, "weight_map");
    if (!json_object_is_type(files, json_type_object) || json_object_object_length(files) == 0) {
        return user_error(err, "%s has no weight_map.", index_path);
    }
    Json *seen = json_owned(arena, json_object_new_object());
    json_object_object_foreach(files, name, value) {
        const char *file = json_object_is_type(value, json_type_string) ? json_object_get_string(value) : NULL;
        if (!file || strchr(file, '/')) {
            return user_error(err, "%s: the shard of %s must be a file in the same directory.", index_path, name);
        }
        if (json_get(seen, file)) continue;
        const char *path = path_join(arena, directory, file);
        if (!path_exists(path)) {
            return user_error(err, "%s lists the shard %s, which is missing.\nCopy or download all the model's files.",
                              index_path, file);
        }
        if (!read_file(arena, path, set, err)) return false;
        json_set_bool(seen, file, true);
    }
    if (!sort_distinct(set, err)) return false;
    json_object_object_foreach(files, listed, shard) {
        if (tensor_set_find(set, listed)) continue;
        return user_error(err, "%s lists %s, but %s lacks it.", index_path, listed, json_object_get_string(shard));
    }
    return true;
}

bool safetensors_read_directory(Arena *arena, const char *directory, TensorSet *set, Error *err) {
    const char *whole = path_join(arena, directory, "model.safetensors");
    const char *index = path_join(arena, directory, "model.safetensors.index.json");
    if (path_exists(whole)) return safetensors_read(arena, whole, set, err);
    return !path_exists(index) || read_shards(arena, directory, index, set, err);
}

static Json *sizes_json(const int64_t *sizes, int count) {
    Json *array = json_object_new_array();
    for (int i = 0; i < count; i++) json_object_array_add(array, json_object_new_int64(sizes[i]));
    return array;
}

Bytes safetensors_header(Arena *arena, const TensorSet *set, int64_t *offsets) {
    Json *header = json_owned(arena, json_object_new_object());
    Json *metadata = json_object_new_object();
    json_set_text(metadata, "format", "pt"); /* transformers asks for it */
    json_object_object_add(header, "__metadata__", metadata);
    /* The widest types go first, which leaves every tensor aligned. */
    int64_t offset = 0;
    for (size_t width = WIDEST_ELEMENT; width > 0; width /= 2) {
        for (int64_t i = 0; i < set->count; i++) {
            const StoredTensor *tensor = &set->items[i];
            if (stored_element_bytes(tensor->type) != width) continue;
            const int64_t range[2] = {offset, offset + (int64_t)stored_bytes(tensor)};
            Json *entry = json_object_new_object();
            json_set_text(entry, "dtype", tensor->type);
            json_object_object_add(entry, "shape", sizes_json(tensor->shape, tensor->rank));
            json_object_object_add(entry, "data_offsets", sizes_json(range, 2));
            json_object_object_add(header, tensor->name, entry);
            offsets[i] = offset;
            offset = range[1];
        }
    }
    const char *text = json_line(header);
    const int64_t length = round_up((int64_t)strlen(text), WIDEST_ELEMENT);
    char *start = arena_printf(arena, "%*s%-*s", (int)sizeof length, "", (int)length, text);
    memcpy(start, &length, sizeof length);
    for (int64_t i = 0; i < set->count; i++) offsets[i] += (int64_t)sizeof length + length;
    return (Bytes){start, sizeof length + (size_t)length};
}
