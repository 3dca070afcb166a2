#include "base/json.h"

#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/input.h"

enum { MAX_NESTING = 64 };

static Json *parse_with(int flags, const char *text, size_t size, int64_t *line, Error *err) {
    if (line) *line = 1;
    if (size > INT_MAX) {
        error_set(err, ERROR_USER, "a JSON value of %zu bytes is above the limit of 2 GB.", size);
        return NULL;
    }
    json_tokener *tokener = json_tokener_new_ex(MAX_NESTING);
    json_tokener_set_flags(tokener, flags | JSON_TOKENER_VALIDATE_UTF8);
    Json *json = json_tokener_parse_ex(tokener, text, (int)size);
    size_t end = json_tokener_get_parse_end(tokener);
    if (json_tokener_get_error(tokener) == json_tokener_continue) { /* a bare number needs to see its end */
        json = json_tokener_parse_ex(tokener, "", 1);
        end = size;
    }
    const enum json_tokener_error status = json_tokener_get_error(tokener);
    json_tokener_free(tokener);
    if (json && end == size) return json;

    const char *cause = json ? "text follows the value" : "the value is null";
    json_object_put(json);
    if (line) *line = line_at(text, end < size ? end : size);
    if (status == json_tokener_error_depth) {
        error_set(err, ERROR_USER, "this JSON is nested deeper than the limit of %d levels.", MAX_NESTING);
        return NULL;
    }
    error_set(err, ERROR_USER, "this is not valid JSON: %s.",
              status == json_tokener_success ? cause : json_tokener_error_desc(status));
    return NULL;
}

static bool is_ascii(const char *text, size_t size) {
    uint8_t bits = 0;
    for (size_t i = 0; i < size; i++) bits |= (uint8_t)text[i];
    return bits < 0x80;
}

static Json *parse_strictly(const char *text, size_t size, int64_t *line, Error *err) {
    const bool faulty = json_c_version_num() >> 8 == 18;
    if (!faulty || size > INT_MAX || is_ascii(text, size))
        return parse_with(JSON_TOKENER_STRICT, text, size, line, err);

    /* In strict mode json-c 0.18 takes every byte above 127 for a control character. So it checks the syntax on a copy
     * without them, and then reads the text itself leniently. */
    char *masked = malloc(size);
    REQUIRE(masked);
    for (size_t i = 0; i < size; i++) masked[i] = (uint8_t)text[i] < 0x80 ? text[i] : '?';
    Json *checked = parse_with(JSON_TOKENER_STRICT, masked, size, line, err);
    free(masked);
    if (!checked) return NULL;
    json_object_put(checked);
    return parse_with(0, text, size, line, err);
}

/* The value of the escape \\uXXXX at `text`, or 0. */
static uint32_t escaped_unit(const char *text, const char *end) {
    char digits[5] = {0};
    if (end - text < 6 || text[0] != '\\' || text[1] != 'u') return 0;
    memcpy(digits, text + 2, 4);
    return strspn(digits, "0123456789abcdefABCDEF") == 4 ? (uint32_t)strtoul(digits, NULL, 16) : 0;
}

/* Copies `text`, with each escaped surrogate pair as UTF-8, and returns the new size. json-c 0.16 reads the pairs of
 * U+nD800 to U+nDFFF as U+FFFD. */
static size_t unescape_pairs(char *copy, const char *text, const char *end) {
    char *next = copy;
    while (text < end) {
        const uint32_t high = escaped_unit(text, end), low = high >> 10 == 0x36 ? escaped_unit(text + 6, end) : 0;
        if (low >> 10 == 0x37) {
            const uint32_t point = 0x10000 + ((high & 0x3ff) << 10 | (low & 0x3ff));
            *next++ = (char)(0xf0 | point >> 18);
            for (int shift = 12; shift >= 0; shift -= 6) *next++ = (char)(0x80 | (point >> shift & 0x3f));
            text += 12;
            continue;
        }
        if (*text == '\\' && text + 1 < end) *next++ = *text++; /* what it escapes starts no escape */
        *next++ = *text++;
    }
    return (size_t)(next - copy);
}

Json *json_parse(const char *text, size_t size, int64_t *line, Error *err) {
    if (size >= 3 && memcmp(text, "\xef\xbb\xbf", 3) == 0) {
        text += 3;
        size -= 3;
    }
    if (size < 12 || !(memmem(text, size, "\\ud", 3) || memmem(text, size, "\\uD", 3)))
        return parse_strictly(text, size, line, err);
    char *copy = malloc(size);
    REQUIRE(copy);
    Json *json = parse_strictly(copy, unescape_pairs(copy, text, text + size), line, err);
    free(copy);
    return json;
}

static void release(void *json) {
    json_object_put(json);
}

Json *json_owned(Arena *arena, Json *json) {
    arena_defer(arena, release, json);
    return json;
}

Json *json_read_object(Arena *arena, const char *path, Error *err) {
    Arena *scratch = arena_new();
    Bytes text;
    int64_t line;
    const bool read = input_text(scratch, path, MAX_TEXT_FILE_BYTES, &text, err);
    Json *json = read ? json_owned(arena, json_parse(text.data, text.size, &line, err)) : NULL;
    arena_free(scratch);
    if (read && !json) error_prefix(err, "%s:%lld", path, (long long)line);
    if (!json) return NULL;
    if (json_object_is_type(json, json_type_object)) return json;
    error_set(err, ERROR_USER, "%s must hold a JSON object.", path);
    return NULL;
}

bool json_write_file(const char *path, Json *json, Error *err) {
    const int style = JSON_C_TO_STRING_PRETTY | JSON_C_TO_STRING_SPACED | JSON_C_TO_STRING_NOSLASHESCAPE;
    Arena *arena = arena_new();
    const char *text = arena_printf(arena, "%s\n", json_object_to_json_string_ext(json, style));
    const bool ok = file_write(path, text, strlen(text), err);
    arena_free(arena);
    return ok;
}

const char *json_line(Json *json) {
    return json_object_to_json_string_ext(json, JSON_C_TO_STRING_PLAIN | JSON_C_TO_STRING_NOSLASHESCAPE);
}

Json *json_get(const Json *object, const char *key) {
    Json *value = NULL;
    if (json_object_is_type(object, json_type_object)) json_object_object_get_ex(object, key, &value);
    return value;
}

const char *json_get_string(const Json *object, const char *key) {
    Json *value = json_get(object, key);
    return json_object_is_type(value, json_type_string) ? json_object_get_string(value) : NULL;
}

Bytes json_bytes(const Json *json) {
    if (!json_object_is_type(json, json_type_string)) return (Bytes){0};
    return (Bytes){json_object_get_string((Json *)json), (size_t)json_object_get_string_len(json)};
}

bool json_as_int(const Json *json, int64_t *value) {
    const double number = json_object_is_type(json, json_type_double) ? json_object_get_double(json) : NAN;
    const bool whole = fabs(number) <= 0x1p53 && number == floor(number);
    if (!whole && !json_object_is_type(json, json_type_int)) return false;
    *value = whole ? (int64_t)number : json_object_get_int64(json);
    return true;
}

bool json_as_number(const Json *json, double *value) {
    if (!json_object_is_type(json, json_type_int) && !json_object_is_type(json, json_type_double)) return false;
    *value = json_object_get_double(json);
    return true;
}

double json_number(const Json *json) {
    double number = NAN;
    json_as_number(json, &number);
    return number;
}

size_t json_length(const Json *json) {
    return json_object_is_type(json, json_type_array) ? json_object_array_length(json) : 0;
}

static Json *shortest_number(double value, bool single) {
    if (!isfinite(value)) return NULL;
    char text[40];
    for (int digits = single ? 6 : 15; digits <= 17; digits++) {
        snprintf(text, sizeof text, "%.*g", digits, value);
        if (single ? strtof(text, NULL) == (float)value : strtod(text, NULL) == value) break;
    }
    if (!strpbrk(text, ".e")) memcpy(text + strlen(text), ".0", sizeof ".0");
    return json_object_new_double_s(value, text);
}

Json *json_new_float(float value) {
    return shortest_number(value, true);
}

Json *json_new_double(double value) {
    return shortest_number(value, false);
}

Json *json_new_bytes(Bytes text) {
    return json_object_new_string_len(text.size > 0 ? text.data : "", (int)text.size);
}

Json *json_new_ids(const int32_t *ids, int64_t count) {
    Json *array = json_object_new_array();
    for (int64_t i = 0; i < count; i++) json_object_array_add(array, json_object_new_int(ids[i]));
    return array;
}

void json_set_int(Json *object, const char *key, int64_t value) {
    json_object_object_add(object, key, json_object_new_int64(value));
}

void json_set_number(Json *object, const char *key, double value) {
    json_object_object_add(object, key, json_new_double(value));
}

void json_set_bool(Json *object, const char *key, bool value) {
    json_object_object_add(object, key, json_object_new_boolean(value));
}

void json_set_text(Json *object, const char *key, const char *text) {
    json_object_object_add(object, key, text ? json_object_new_string(text) : NULL);
}
