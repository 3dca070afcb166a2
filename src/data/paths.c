#include "data/paths.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/stream.h"

/* The folders that a walk is inside, so that a link to one of them is not followed for ever. */
typedef struct Ancestor {
    const struct Ancestor *parent;
    struct stat status;
} Ancestor;

static bool is_half_of_pair(const char *path) {
    return text_ends_with(path, ".bin") || text_ends_with(path, ".idx");
}

static void add_file(Arena *arena, const char *path, DataFiles *files) {
    const bool indexed = is_half_of_pair(path);
    if (indexed) path = arena_strndup(arena, path, strlen(path) - strlen(".bin"));
    LIST_PUSH(arena, *files, (DataFile){path, indexed});
}

/* A pair is listed once, at its .bin. Half a pair is listed too, so that opening it reports the other half. */
static bool is_second_of_pair(Arena *arena, const char *path) {
    if (!text_ends_with(path, ".idx")) return false;
    return path_exists(arena_printf(arena, "%.*s.bin", (int)(strlen(path) - strlen(".idx")), path));
}

static bool walk(Arena *arena, const char *path, const Ancestor *parent, DataFiles *files, Error *err) {
    Ancestor self = {.parent = parent};
    if (stat(path, &self.status) != 0) return errno_error(err, "open", path);
    if (S_ISREG(self.status.st_mode) && !is_second_of_pair(arena, path)) add_file(arena, path, files);
    if (!S_ISDIR(self.status.st_mode)) return true;
    for (const Ancestor *a = parent; a; a = a->parent) {
        if (a->status.st_dev == self.status.st_dev && a->status.st_ino == self.status.st_ino) return true;
    }
    StringList names;
    if (!directory_list(arena, path, &names, err)) return false;
    for (int64_t i = 0; i < names.count; i++) {
        if (names.items[i][0] == '.') continue;
        if (!walk(arena, path_join(arena, path, names.items[i]), &self, files, err)) return false;
    }
    return true;
}

static bool parse_number(const char *text, double *value) {
    char *end;
    *value = strtod(text, &end);
    return end != text && *end == '\0';
}

static bool report_missing(Arena *arena, const char *path, Error *err) {
    const char *prepared = arena_printf(arena, "%s_text_document", path);
    double weight;
    if (path_exists(arena_printf(arena, "%s.idx", prepared))) {
        return user_error(err, "%s does not exist.\nDid you mean %s?", path, prepared);
    }
    if (parse_number(path, &weight)) {
        return user_error(err, "%s does not exist.\nIf it is a weight, put one before every path.", path);
    }
    return user_error(err, "%s does not exist.\nName a file, a folder, or the prefix of a .bin and an .idx.", path);
}

bool paths_expand(Arena *arena, const char *path, DataFiles *files, Error *err) {
    const bool has_idx = path_exists(arena_printf(arena, "%s.idx", path));
    const bool has_bin = path_exists(arena_printf(arena, "%s.bin", path));
    if (path_exists(path) ? has_idx && has_bin : has_idx || has_bin) {
        LIST_PUSH(arena, *files, (DataFile){path, .indexed = true});
        return true;
    }
    if (!path_exists(path)) return report_missing(arena, path, err);
    if (!path_is_directory(path)) {
        add_file(arena, path, files);
        return true;
    }
    const int64_t before = files->count;
    if (!walk(arena, path, NULL, files, err)) return false;
    return files->count > before || user_error(err, "the folder %s holds no files, hidden ones aside.", path);
}

static bool has_weights(StringList words) {
    double weight;
    for (int64_t i = 0; i < words.count; i += 2) {
        if (!parse_number(words.items[i], &weight)) return false;
    }
    return words.count % 2 == 0;
}

bool paths_parse(Arena *arena, StringList words, FileGroups *groups, Error *err) {
    *groups = (FileGroups){0};
    const bool weighted = has_weights(words);
    for (int64_t i = 0; i < words.count; i++) {
        if (weighted || i == 0) LIST_PUSH(arena, *groups, (FileGroup){0});
        FileGroup *group = &groups->items[groups->count - 1];
        if (weighted) {
            const char *weight = words.items[i++];
            if (!parse_number(weight, &group->weight) || !isfinite(group->weight) || group->weight <= 0) {
                return user_error(err, "the weight of %s is %s, but must be above 0.", words.items[i], weight);
            }
        }
        if (!paths_expand(arena, words.items[i], &group->files, err)) return false;
    }
    return true;
}

bool paths_from_options(Arena *arena, const Options *options, StringList *words, Error *err) {
    *words = options_list(options, "data-path");
    const char *path = options_text(options, "data-args-path");
    if (!path) return true;
    if (words->count > 0) return user_error(err, "--data-path and --data-args-path both list the data.\nDrop one.");

    Stream *stream = stream_open(arena, path, err);
    if (!stream) return false;
    Bytes text;
    if (!stream_peek(stream, SIZE_MAX, &text, err)) return error_context(err, "%s", path);
    *words = words_of(arena, bytes_copy(arena, text).data);
    return words->count > 0 || user_error(err, "%s lists no data.\nIt should hold the words of a --data-path.", path);
}
