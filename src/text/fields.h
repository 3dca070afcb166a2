/* The fields of tokenizer.json's objects. */
#pragma once

#include <xxhash.h>

#include "base/json.h"
#include "base/random.h"

/* A copy, since the file's JSON is large and does not outlive loading. */
static inline bool field_text(Arena *arena, const Json *object, const char *key, Bytes *text, Error *err) {
    *text = json_bytes(json_get(object, key));
    if (!text->data) return user_error(err, "\"%s\" must be a string.", key);
    *text = bytes_copy(arena, *text);
    return true;
}

/* Leaves `*value` as it is if the field is absent. */
static inline bool field_switch(const Json *object, const char *key, bool *value, Error *err) {
    const Json *json = json_get(object, key);
    if (!json) return true;
    *value = json_object_get_boolean(json);
    return json_object_is_type(json, json_type_boolean) || user_error(err, "\"%s\" must be true or false.", key);
}

static inline bool field_list(const Json *object, const char *key, const Json **list, Error *err) {
    *list = json_get(object, key);
    return json_object_is_type(*list, json_type_array) || user_error(err, "\"%s\" must be a list.", key);
}

static inline uint64_t hash_bytes(uint64_t hash, Bytes text) {
    return XXH3_64bits_withSeed(text.data, text.size, hash);
}
