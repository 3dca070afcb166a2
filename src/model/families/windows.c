#include "model/families/windows.h"

#include <stdlib.h>

enum { MAX_WINDOW = 1000000000 };

bool windows_read(Arena *arena, const ConfigRule *marks, const Json *config, int64_t keys, bool always,
                  Options *options, Error *err) {
    Options *marked = options_new(arena);
    if (!config_rules_read(arena, marks, config, marked, err) || !config_rules_require(marks, config, "", err)) {
        return false;
    }
    const char *pattern = options_text(marked, "hybrid-layer-pattern");
    if (!always && !strchr(pattern, '1')) return true;
    if (!config_count(config, "sliding_window", MAX_WINDOW, &keys, err) ||
        !set_from_model(options, "window-size", arena_printf(arena, "%lld,0", (long long)keys - 1), err)) {
        return false;
    }
    if (!strchr(pattern, '0')) return true;

    char *list = arena_printf(arena, "[%s", pattern);
    for (size_t i = 2; i <= strlen(pattern); i += 2) list[i] = pattern[i] ? ',' : ']';
    return set_from_model(options, "window-attn-skip-freq", list, err) &&
           set_from_model(options, "window-attn-by-block", "true", err);
}

/* Only the spelling that windows_read gives comes out right; any other is found unfit when it is read back. */
void windows_write(const ConfigRule *marks, const Json *description, Json *config) {
    const char *size = json_get_string(description, "window-size");
    const char *list = json_get_string(description, "window-attn-skip-freq");
    Arena *arena = arena_new();
    char *pattern = arena_strdup(arena, json_get_string(description, "hybrid-layer-pattern"));
    const size_t length = strlen(pattern), listed = list ? strlen(list) : 0;
    for (size_t i = 0; i < length; i += 2) pattern[i] = size && (i + 1 >= listed || list[i + 1] == '1') ? '1' : '0';

    Json *marked = json_owned(arena, json_object_new_object());
    json_set_text(marked, "hybrid-layer-pattern", pattern);
    config_rules_write(marks, marked, config);
    if (size) config_put(config, "sliding_window", json_object_new_int64(strtol(size, NULL, 10) + 1));
    arena_free(arena);
}
