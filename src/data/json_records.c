#include "data/json_records.h"

#include "data/encode.h"
#include "data/json_items.h"
#include "data/paths.h"

static JsonItems *open_items(Arena *arena, const char *path, Error *err) {
    if (file_is_parquet(path)) return json_items_of_parquet(arena, path, err);
    Stream *stream = stream_open(arena, path, err);
    return stream ? json_items_of_stream(arena, stream) : NULL;
}

static bool read_items(Arena *arena, JsonItems *items, const char *path, JsonRecords *records, Error *err) {
    for (;;) {
        Bytes text;
        int64_t line;
        const bool ok = json_items_next(items, &text, &line, err);
        if (ok && !text.data) return true;
        const JsonRecord record = {ok ? json_owned(arena, json_item_parse(text, err)) : NULL,
                                   place_of(arena, path, line)};
        if (!record.json) return error_context(err, "%s", record.place);
        LIST_PUSH(arena, *records, record);
    }
}

bool json_records_read(Arena *arena, const char *path, JsonRecords *records, Error *err) {
    DataFiles files = {0};
    bool ok = paths_expand(arena, path, &files, err);
    for (int64_t i = 0; ok && i < files.count; i++) {
        const DataFile file = files.items[i];
        if (file.indexed) return user_error(err, "%s holds tokens, not records.\nGive JSON or Parquet.", file.path);
        Arena *scratch = arena_new();
        JsonItems *items = open_items(scratch, file.path, err);
        ok = items && read_items(arena, items, file.path, records, err);
        arena_free(scratch);
    }
    return ok;
}
