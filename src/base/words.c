#include "base/words.h"

#include <string.h>

static const char spaces[] = " \t\n";

bool text_starts_with(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

bool text_ends_with(const char *text, const char *suffix) {
    const size_t length = strlen(text), suffix_length = strlen(suffix);
    return length >= suffix_length && strcmp(text + length - suffix_length, suffix) == 0;
}

StringList words_of(Arena *arena, const char *text) {
    StringList words = {0};
    while (text && *text) {
        const size_t length = strcspn(text, spaces);
        if (length > 0) LIST_PUSH(arena, words, arena_strndup(arena, text, length));
        text += length + strspn(text + length, spaces);
    }
    return words;
}

bool words_include(const char *text, const char *word) {
    while (text && *text) {
        const size_t length = strcspn(text, spaces);
        if (length == strlen(word) && strncmp(text, word, length) == 0) return true;
        text += length + strspn(text + length, spaces);
    }
    return false;
}

const char *words_joined(Arena *arena, StringList words, const char *separator) {
    size_t bytes = 1;
    for (int64_t i = 0; i < words.count; i++) bytes += strlen(separator) + strlen(words.items[i]);
    char *text = arena_alloc(arena, bytes), *end = text;
    for (int64_t i = 0; i < words.count; i++) end = stpcpy(stpcpy(end, i > 0 ? separator : ""), words.items[i]);
    return text;
}

bool string_list_has(StringList list, const char *name) {
    for (int64_t i = 0; i < list.count; i++) {
        if (strcmp(list.items[i], name) == 0) return true;
    }
    return false;
}
