#include "data/json_items.h"

#include <fcntl.h>
#include <math.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/json.h"
#include "base/python.h"

static const PythonJob parquet_job = {"data/parquet.py", "pyarrow", "reading Parquet",
                                      "Run scripts/build, or pip install pyarrow, or save the data as JSON Lines."};

typedef enum Layout { LAYOUT_UNKNOWN, LAYOUT_LINES, LAYOUT_ARRAY, LAYOUT_PARQUET } Layout;

struct JsonItems {
    Layout layout;
    Stream *stream;
    Child *parquet;
    int64_t line;  /* of what is unread */
    int64_t count; /* of an array's items so far */
};

bool file_is_parquet(const char *path) {
    struct stat status;
    if (stat(path, &status) != 0 || !S_ISREG(status.st_mode)) return false;
    const Bytes mark = bytes_of("PAR1\x15");
    char start[sizeof "PAR1"];
    const int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) return false;
    const ssize_t size = read(descriptor, start, sizeof start);
    close(descriptor);
    return size > 0 && bytes_equal((Bytes){start, (size_t)size}, mark);
}

JsonItems *json_items_of_stream(Arena *arena, Stream *stream) {
    JsonItems *items = ARENA_NEW(arena, JsonItems);
    *items = (JsonItems){.stream = stream, .line = 1};
    return items;
}

JsonItems *json_items_of_parquet(Arena *arena, const char *path, Error *err) {
    JsonItems *items = ARENA_NEW(arena, JsonItems);
    *items = (JsonItems){.layout = LAYOUT_PARQUET, .parquet = python_start(arena, &parquet_job, path, err), .line = 1};
    if (!items->parquet) error_prefix(err, "%s", path);
    return items->parquet ? items : NULL;
}

static bool next_row(JsonItems *items, Bytes *text, Error *err) {
    Bytes line;
    if (!child_receive(items->parquet, INFINITY, &line, err)) return false;
    items->line++;
    if (line.data[0] == '{') *text = line;
    return !text_starts_with(line.data, "error ") ||
           user_error(err, "this Parquet file cannot be read: %s.\nCopy or write it again.",
                      line.data + strlen("error "));
}

static void consume(JsonItems *items, Bytes text, size_t size) {
    items->line += count_line_ends(text.data, size);
    stream_skip(items->stream, size);
}

/* Skips white space. `*next` is the byte that follows, or EOF. */
static bool look_ahead(JsonItems *items, int *next, Error *err) {
    for (;;) {
        Bytes text;
        if (!stream_peek(items->stream, 1, &text, err)) return false;
        *next = text.size > 0 ? (uint8_t)text.data[0] : EOF;
        if (*next != ' ' && *next != '\t' && *next != '\n') return true;
        consume(items, text, 1);
    }
}

static bool take_line(JsonItems *items, Bytes *line, Error *err) {
    for (size_t searched = 0;;) {
        Bytes text;
        if (!stream_peek(items->stream, searched + 1, &text, err)) return false;
        const char *end = memchr(text.data + searched, '\n', text.size - searched);
        if (end || text.size == searched) {
            *line = (Bytes){text.data, end ? (size_t)(end - text.data) : text.size};
            stream_skip(items->stream, line->size);
            return true;
        }
        searched = text.size;
    }
}

/* An item of an array ends at the first comma or bracket outside it. The parser checks all else. */
static bool take_item(JsonItems *items, Bytes *item, Error *err) {
    Bytes text = {0};
    int64_t depth = 0;
    bool in_string = false, escaped = false;
    for (size_t at = 0;; at++) {
        if (at == text.size && !stream_peek(items->stream, at + 1, &text, err)) return false;
        if (at == text.size) return user_error(err, "the file ends inside its JSON array.\nCopy or write it again.");
        const char c = text.data[at];
        if (in_string) {
            in_string = escaped || c != '"';
            escaped = !escaped && c == '\\';
            continue;
        }
        in_string = c == '"';
        if (depth <= 0 && (c == ',' || c == ']')) {
            *item = (Bytes){text.data, at};
            consume(items, text, at);
            return true;
        }
        depth += (c == '{' || c == '[') - (c == '}' || c == ']');
    }
}

/* Passes the "[" or "," before an item. Sets `*next` as look_ahead does, and to EOF at the end of the array. */
static bool pass_separator(JsonItems *items, int *next, Error *err) {
    const bool at_end = *next == ']';
    stream_skip(items->stream, 1);
    if (!look_ahead(items, next, err)) return false;
    if (at_end) {
        return *next == EOF || user_error(err, "text follows the JSON array.\n"
                                               "A file holds one array of records, or one record on each line.");
    }
    if (*next == EOF) return user_error(err, "the file ends inside its JSON array.\nCopy or write it again.");
    return items->count++ > 0 || *next != ']' || pass_separator(items, next, err);
}

bool json_items_next(JsonItems *items, Bytes *text, int64_t *line, Error *err) {
    *text = (Bytes){0};
    *line = items->line;
    if (items->layout == LAYOUT_PARQUET) return next_row(items, text, err);
    int next = EOF;
    bool ok = look_ahead(items, &next, err);
    if (items->layout == LAYOUT_UNKNOWN) items->layout = next == '[' ? LAYOUT_ARRAY : LAYOUT_LINES;
    if (ok && next != EOF && items->layout == LAYOUT_ARRAY) ok = pass_separator(items, &next, err);
    *line = items->line;
    if (!ok || next == EOF) return ok;
    return items->layout == LAYOUT_ARRAY ? take_item(items, text, err) : take_line(items, text, err);
}

Json *json_item_parse(Bytes text, Error *err) {
    Error problem = {.message = "this record is not a JSON object."};
    Json *record = json_parse(text.data, text.size, NULL, &problem);
    if (json_object_is_type(record, json_type_object)) return record;
    json_object_put(record);
    error_set(err, ERROR_USER, "%s\nA file holds one whole object on each line, or one array of objects.",
              problem.message);
    return NULL;
}
