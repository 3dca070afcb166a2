#include "report/samples.h"

#include "report/lines.h"
#include "rl/examples.h"
#include "text/utf8.h"

enum { MOST_ROLLOUTS = 100, KEPT_BYTES = 2000 /* at each end of a text */ };

/* A value that is no string is shown as its JSON. */
static void copy_text(Json *to, const Json *from, const char *key) {
    Json *value = json_get(from, key);
    if (!value) return;
    const bool is_string = json_object_is_type(value, json_type_string);
    const Bytes text = is_string ? json_bytes(value) : bytes_of(json_line(value));
    if (text.size <= (size_t)3 * KEPT_BYTES) {
        json_object_object_add(to, key, json_new_bytes(text));
        return;
    }
    const size_t head = utf8_previous(text.data, KEPT_BYTES), tail = utf8_previous(text.data, text.size - KEPT_BYTES);
    char cut[3 * KEPT_BYTES];
    memcpy(cut, text.data, head);
    const size_t start =
        head + (size_t)snprintf(cut + head, sizeof cut - head, "\n[... %zu bytes left out ...]\n", tail - head);
    memcpy(cut + start, text.data + tail, text.size - tail);
    json_object_object_add(to, key, json_new_bytes((Bytes){cut, start + text.size - tail}));
}

static void copy_number(Json *to, const Json *from, const char *key) {
    json_set_number(to, key, json_number(json_get(from, key)));
}

static bool add_rollout(Json *line, void *samples, Error *err) {
    const Json *given = json_get(line, "responses");
    if (!check_format_version(line, EXAMPLES_VERSION, err)) return false;
    if (!json_object_is_type(given, json_type_array))
        return user_error(err, "this line has no list of responses.\nRemove the line, or the file.");
    Json *rollout = json_object_new_object(), *responses = json_object_new_array();
    copy_number(rollout, line, "iteration");
    copy_number(rollout, line, "rollout");
    copy_text(rollout, line, "prompt");
    copy_text(rollout, line, "label");
    for (size_t i = 0; i < json_object_array_length(given); i++) {
        Json *response = json_object_new_object();
        copy_text(response, json_object_array_get_idx(given, i), "text");
        copy_number(response, json_object_array_get_idx(given, i), "tokens");
        copy_number(response, json_object_array_get_idx(given, i), "reward");
        json_object_array_add(responses, response);
    }
    json_object_object_add(rollout, "responses", responses);
    json_object_array_add(samples, rollout);
    return true;
}

bool samples_read(Arena *arena, const char *path, Json *samples, Error *err) {
    Lines lines;
    if (!lines_read(arena, path, &lines, err)) return false;
    const int64_t count = min_i64(lines.count, MOST_ROLLOUTS);
    for (int64_t i = 0; i < count; i++) {
        const Line line = lines.items[i * (lines.count - 1) / max_i64(count - 1, 1)];
        if (!line_use(path, line, add_rollout, samples, err)) return false;
    }
    return true;
}
