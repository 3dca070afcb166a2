#include "report/lines.h"

#include <ctype.h>
#include <string.h>

static bool is_blank(Bytes text) {
    size_t spaces = 0;
    while (spaces < text.size && isspace((unsigned char)text.data[spaces])) spaces++;
    return spaces == text.size;
}

static bool is_json(Bytes text) {
    Error cut_short;
    Json *json = json_parse(text.data, text.size, NULL, &cut_short);
    const bool parsed = json != NULL;
    json_object_put(json);
    return parsed;
}

bool lines_read(Arena *arena, const char *path, Lines *lines, Error *err) {
    Bytes file;
    if (!file_map(arena, path, &file, err)) return false;
    *lines = (Lines){0};
    int64_t number = 1;
    for (size_t start = 0; start < file.size; number++) {
        const char *text = file.data + start, *end = memchr(text, '\n', file.size - start);
        const Line line = {{text, end ? (size_t)(end - text) : file.size - start}, number};
        if (!is_blank(line.text) && (end || is_json(line.text))) LIST_PUSH(arena, *lines, line);
        start += line.text.size + 1;
    }
    return true;
}

bool line_use(const char *path, Line line, bool (*use)(Json *json, void *context, Error *err), void *context,
              Error *err) {
    Json *json = json_parse(line.text.data, line.text.size, NULL, err);
    const bool ok = json && use(json, context, err);
    json_object_put(json);
    return ok || error_context(err, "%s:%lld", path, (long long)line.number);
}

bool check_format_version(const Json *object, int known, Error *err) {
    int64_t version = 0;
    if (!json_as_int(json_get(object, "format_version"), &version))
        return user_error(err, "there is no format_version.\nRemove the file if braid did not write it.");
    return version == known ||
           user_error(err, "its format_version is %lld, but this braid reads %d.\nUse a newer braid.",
                      (long long)version, known);
}
