#include "base/input.h"

#include "base/stream.h"

bool input_map(Arena *arena, const char *path, Bytes *bytes, Error *err) {
    return file_map(arena, path, bytes, err) && (check_not_lfs_pointer(*bytes, err) || error_context(err, "%s", path));
}

/* The text lives in `scratch`. */
static bool read_text(Arena *scratch, const char *path, size_t limit, Bytes *text, Error *err) {
    if (!file_map(scratch, path, text, err)) return false;
    if (text->size <= limit) {
        Stream *stream = stream_open(scratch, path, err);
        if (!stream) return false;
        if (!stream_peek(stream, limit + 1, text, err)) return error_context(err, "%s", path);
    }
    return text->size <= limit ||
           user_error(err, "%s is larger than %zu MiB, the limit for such a file.\nCheck that it is the right one.",
                      path, limit >> 20);
}

bool input_text(Arena *arena, const char *path, size_t limit, Bytes *text, Error *err) {
    Arena *scratch = arena_new();
    Bytes found;
    const bool ok = read_text(scratch, path, limit, &found, err);
    if (ok) *text = (Bytes){arena_strndup(arena, found.data, found.size), found.size};
    arena_free(scratch);
    return ok;
}

int64_t line_at(const char *text, size_t offset) {
    return 1 + count_line_ends(text, offset);
}
