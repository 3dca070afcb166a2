#include "text/scan.h"

#include "base/json.h"
#include "text/utf8.h"

static Bytes take(Bytes *rest, size_t size) {
    const Bytes taken = {rest->data, size};
    if (size > 0) *rest = bytes_between(*rest, size, rest->size); /* an absent member has no data */
    return taken;
}

static void skip_space(Bytes *rest) {
    size_t size = 0;
    for (; size < rest->size; size++) {
        const char c = rest->data[size];
        if (c != ' ' && c != '\n' && c != '\r' && c != '\t') break;
    }
    take(rest, size);
}

bool scan_mark(Bytes *rest, char mark) {
    skip_space(rest);
    if (rest->size == 0 || rest->data[0] != mark) return false;
    take(rest, 1);
    return true;
}

/* The offset of the quote that ends the string which starts at `at`, or the size of the text. */
static size_t closing_quote(Bytes text, size_t at) {
    for (at++; at < text.size; at += text.data[at] == '\\' ? 2 : 1) {
        if (text.data[at] == '"') return at;
    }
    return text.size;
}

/* With its quotes; empty if no whole string comes next. */
static Bytes take_quoted(Bytes *rest) {
    skip_space(rest);
    const size_t end = rest->size > 0 && rest->data[0] == '"' ? closing_quote(*rest, 0) : rest->size;
    return take(rest, end < rest->size ? end + 1 : 0);
}

bool scan_string(Arena *arena, Bytes *rest, Bytes *value) {
    const Bytes quoted = take_quoted(rest);
    if (quoted.size == 0) return false;
    *value = bytes_between(quoted, 1, quoted.size - 1);
    if (memchr(value->data, '\\', value->size)) {
        Error ignored;
        Json *json = json_parse(quoted.data, quoted.size, NULL, &ignored);
        if (!json) return false;
        *value = bytes_copy(arena, json_bytes(json));
        json_object_put(json);
    }
    return utf8_valid_length(*value) == value->size;
}

bool scan_number(Bytes *rest, int32_t limit, int32_t *value) {
    skip_space(rest);
    size_t size = 0;
    int64_t number = 0;
    for (; size < rest->size && rest->data[size] >= '0' && rest->data[size] <= '9'; size++) {
        number = min_i64(10 * number + (rest->data[size] - '0'), limit);
    }
    *value = (int32_t)number;
    return take(rest, size).size > 0 && number < limit;
}

/* Takes all up to the next comma or closing bracket that lies in no bracket or string. */
static Bytes take_item(Bytes *rest) {
    size_t at = 0;
    for (int64_t depth = 0; at < rest->size; at++) {
        const char c = rest->data[at];
        if (c == '"') at = closing_quote(*rest, at);
        depth += (c == '{' || c == '[') - (c == '}' || c == ']');
        if (at == rest->size || depth < 0 || (depth == 0 && c == ',')) break;
    }
    return take(rest, at);
}

Bytes scan_member(Bytes object, const char *key) {
    for (bool more = scan_mark(&object, '{'); more; more = scan_mark(&object, ',')) {
        const Bytes quoted = take_quoted(&object);
        if (quoted.size == 0 || !scan_mark(&object, ':')) break;
        const Bytes value = take_item(&object);
        if (bytes_equal(bytes_between(quoted, 1, quoted.size - 1), bytes_of(key))) return value;
    }
    return (Bytes){0};
}

size_t scan_count(Bytes value) {
    size_t count = 0;
    for (bool more = scan_mark(&value, '{') || scan_mark(&value, '['); more; more = scan_mark(&value, ',')) {
        take_item(&value);
        count++;
    }
    return count;
}
