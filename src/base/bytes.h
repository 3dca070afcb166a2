/* A view of bytes that something else owns. They may hold a NUL, and need not end in one. */
#pragma once

#include <string.h>

#include "base/arena.h"

typedef struct Bytes {
    const char *data;
    size_t size;
} Bytes;

static inline Bytes bytes_between(Bytes text, size_t start, size_t end) {
    return (Bytes){text.data + start, end - start};
}

static inline bool bytes_start_with(Bytes text, Bytes prefix) {
    return text.size >= prefix.size && memcmp(text.data, prefix.data, prefix.size) == 0;
}

static inline bool bytes_equal(Bytes a, Bytes b) {
    return a.size == b.size && bytes_start_with(a, b);
}

static inline Bytes bytes_of(const char *text) {
    return (Bytes){text, strlen(text)};
}

/* A NUL follows the copy. */
static inline Bytes bytes_copy(Arena *arena, Bytes text) {
    return (Bytes){arena_strndup(arena, text.data, text.size), text.size};
}

static inline int64_t count_line_ends(const char *text, size_t size) {
    int64_t count = 0;
    for (size_t i = 0; i < size; i++) count += text[i] == '\n';
    return count;
}
