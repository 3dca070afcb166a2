/* json-c, held strict, with getters that never coerce. */
#pragma once

#include <json-c/json.h>

#include "base/file.h"

typedef struct json_object Json;

/* Parses exactly one value, after an optional byte-order mark. The caller releases it with json_object_put.
 * The message of an error gives the cause; `*line`, if asked for, is where it lies, from 1. */
Json *json_parse(const char *text, size_t size, int64_t *line, Error *err);

/* Reads a file that holds one JSON object. The result lives as long as `arena`. */
Json *json_read_object(Arena *arena, const char *path, Error *err);

/* Makes `arena` the owner of `json`, and returns it. */
Json *json_owned(Arena *arena, Json *json);

/* Writes indented text, atomically. */
bool json_write_file(const char *path, Json *json, Error *err);

/* One line, valid until `json` changes or is released. */
const char *json_line(Json *json);

/* NULL if `object` is not an object, or the key is absent or null. */
Json *json_get(const Json *object, const char *key);

/* NULL unless the value is a string. */
const char *json_get_string(const Json *object, const char *key);

/* No data unless the value is a string, which may hold a NUL. */
Bytes json_bytes(const Json *json);

/* False unless the value has that type. An integer is a number too. */
bool json_as_int(const Json *json, int64_t *value);
bool json_as_number(const Json *json, double *value);

/* NaN unless the value is a number, since null stands for one that is not finite. */
double json_number(const Json *json);

/* 0 unless the value is an array. */
size_t json_length(const Json *json);

/* Numbers in the fewest digits that read back as the same float or double. Infinity and NaN become null. */
Json *json_new_float(float value);
Json *json_new_double(double value);

Json *json_new_bytes(Bytes text);
Json *json_new_ids(const int32_t *ids, int64_t count);

/* Each sets a key of an object. A NULL text, like a number that is not finite, becomes null. */
void json_set_int(Json *object, const char *key, int64_t value);
void json_set_number(Json *object, const char *key, double value);
void json_set_bool(Json *object, const char *key, bool value);
void json_set_text(Json *object, const char *key, const char *text);
