#include "text/rewrite.h"

#include <string.h>
#include <utf8proc.h>

#include "text/unicode.h"
#include "text/utf8.h"

enum { LONGEST_DECOMPOSITION = 18, CODE_POINT_BITS = 21, CLASS_SHIFT = 56 };

typedef struct Writer {
    Buffer *buffer;
    size_t size;
} Writer;

static void write_bytes(Writer *writer, Bytes text) {
    char *data = buffer_reserve(writer->buffer, writer->size + text.size);
    memcpy(data + writer->size, text.data, text.size);
    writer->size += text.size;
}

static Bytes finish(Writer *writer, Bytes rest) {
    write_bytes(writer, rest);
    return (Bytes){writer->buffer->data, writer->size};
}

Rewrite rewrite_normal_form(Arena *arena, RewriteKind kind) {
    const UnicodeProperty property = kind == REWRITE_NFC ? UNICODE_NFC_UNSTABLE : UNICODE_NFKC_UNSTABLE;
    bool *unstable = ARENA_ARRAY(arena, bool, CODE_POINTS);
    for (const UnicodeRange *range = unicode_ranges; range->first < CODE_POINTS; range++) {
        if (range->properties & property) memset(unstable + range->first, 1, (size_t)(range[1].first - range->first));
    }
    return (Rewrite){.kind = kind, .unstable = unstable};
}

static int compare_keys(const void *a, const void *b) {
    const uint64_t left = *(const uint64_t *)a;
    const uint64_t right = *(const uint64_t *)b;
    return (left > right) - (left < right);
}

/* Sorts each run of marks by combining class, stably. utf8proc's own sort takes quadratic time. */
static void order_marks(int32_t *points, size_t count, Buffer *scratch) {
    uint64_t *keys = buffer_reserve(scratch, count * sizeof *keys);
    for (size_t start = 0, end = 0; start < count; start = end + 1) {
        for (end = start; end < count; end++) {
            const uint64_t class = (uint64_t)utf8proc_get_property(points[end])->combining_class;
            if (class == 0) break;
            keys[end] = class << CLASS_SHIFT | end << CODE_POINT_BITS | (uint64_t)points[end];
        }
        if (end - start < 2) continue;
        qsort(keys + start, end - start, sizeof *keys, compare_keys);
        for (size_t i = start; i < end; i++) points[i] = (int32_t)(keys[i] & ((1U << CODE_POINT_BITS) - 1));
    }
}

typedef struct NormalScratch {
    Buffer points, keys;
} NormalScratch;

static void write_normalized(Writer *writer, Bytes text, RewriteKind kind, NormalScratch *scratch) {
    const utf8proc_option_t options = UTF8PROC_STABLE | UTF8PROC_COMPOSE | (kind == REWRITE_NFKC ? UTF8PROC_COMPAT : 0);
    int32_t *points = buffer_reserve(&scratch->points, 0);
    size_t count = 0;
    for (size_t at = 0; at < text.size; at += (size_t)utf8_length(text.data[at])) {
        points = buffer_reserve(&scratch->points, (count + LONGEST_DECOMPOSITION) * sizeof *points);
        const int32_t character = utf8_read(text.data + at);
        count += (size_t)utf8proc_decompose_char(character, points + count, LONGEST_DECOMPOSITION, options, NULL);
    }
    order_marks(points, count, &scratch->keys);
    const utf8proc_ssize_t composed = utf8proc_normalize_utf32(points, (utf8proc_ssize_t)count, options);
    for (utf8proc_ssize_t i = 0; i < composed; i++) {
        char spelling[4];
        write_bytes(writer, (Bytes){spelling, (size_t)utf8_write(spelling, points[i])});
    }
}

/* The offset of the first character from `at` on that is unstable, or that is not. */
static size_t find_character(const Rewrite *rewrite, Bytes text, size_t at, bool unstable) {
    while (at < text.size && rewrite->unstable[utf8_read(text.data + at)] != unstable) {
        const int length = utf8_length(text.data[at]);
        at += length == 1 ? ascii_length(bytes_between(text, at, text.size)) : (size_t)length;
    }
    return at;
}

/* Only a run of unstable characters and the one before it can change. utf8proc thus sees no character newer than
 * those that the tokenizers package normalizes, and on the older ones all versions of Unicode agree. */
static Bytes normalize(const Rewrite *rewrite, Bytes text, Buffer *buffer) {
    Writer writer = {buffer};
    NormalScratch scratch = {0};
    size_t done = 0;
    for (size_t start; (start = find_character(rewrite, text, done, true)) < text.size;) {
        const size_t end = find_character(rewrite, text, start, false);
        const size_t base = start > 0 ? utf8_previous(text.data, start) : 0;
        if (unicode_has(utf8_read(text.data + base), UNICODE_NORMALIZED)) start = base;
        write_bytes(&writer, bytes_between(text, done, start));
        write_normalized(&writer, bytes_between(text, start, end), rewrite->kind, &scratch);
        done = end;
    }
    buffer_release(&scratch.points);
    buffer_release(&scratch.keys);
    return done == 0 ? text : finish(&writer, bytes_between(text, done, text.size));
}

static Bytes replace(const Rewrite *rewrite, Bytes text, Buffer *buffer) {
    Writer writer = {buffer};
    for (const char *found; (found = memmem(text.data, text.size, rewrite->old.data, rewrite->old.size));) {
        const size_t start = (size_t)(found - text.data);
        write_bytes(&writer, bytes_between(text, 0, start));
        write_bytes(&writer, rewrite->text);
        text = bytes_between(text, start + rewrite->old.size, text.size);
    }
    return finish(&writer, text);
}

Bytes rewrite_apply(const Rewrite *rewrite, Bytes text, bool starts_input, Buffer *buffer) {
    if (rewrite->kind == REWRITE_NFC || rewrite->kind == REWRITE_NFKC) return normalize(rewrite, text, buffer);
    if (rewrite->kind == REWRITE_SENTENCEPIECE) return spm_normalize(rewrite->normalizer, text, buffer);
    if (rewrite->kind == REWRITE_REPLACE) return replace(rewrite, text, buffer);
    if (rewrite->kind == REWRITE_ENSURE_FIRST_PREFIX && !starts_input) return text;
    if (rewrite->kind != REWRITE_PREPEND && bytes_start_with(text, rewrite->text)) return text;
    Writer writer = {buffer};
    write_bytes(&writer, rewrite->text);
    return finish(&writer, text);
}

Bytes rewrite_token(Arena *arena, const Rewrite *rewrite, Bytes spelling) {
    Buffer buffer = {0};
    const Bytes text = bytes_copy(arena, rewrite_apply(rewrite, spelling, false, &buffer));
    buffer_release(&buffer);
    return text;
}

Bytes unmark_spaces(Arena *arena, Bytes spelling) {
    return rewrite_token(arena, &(Rewrite){REWRITE_REPLACE, bytes_of(SPACE_MARK), bytes_of(" ")}, spelling);
}
