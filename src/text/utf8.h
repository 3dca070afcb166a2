/* UTF-8, held to the letter: no overlong forms, no surrogates, nothing above U+10FFFF. */
#pragma once

#include "base/file.h"

/* What starts at `text`, which has `size` > 0 bytes: a character, or the longest start of one (at least one byte). */
typedef struct Utf8Step {
    int length;
    bool valid;
    bool unfinished; /* invalid only because the text ends */
} Utf8Step;
Utf8Step utf8_step(const char *text, size_t size);

/* The offset of the first invalid byte, or the size of the text. */
size_t utf8_valid_length(Bytes text);

/* The offset of the first byte above 127, or the size of the text. */
size_t ascii_length(Bytes text);

/* Writes up to 4 bytes and returns their number. */
int utf8_write(char *out, int32_t code_point);

/* The rest take valid text only. */
static inline int utf8_length(char first) {
    const uint8_t byte = (uint8_t)first;
    return 1 + (byte >= 0xc0) + (byte >= 0xe0) + (byte >= 0xf0);
}

static inline bool utf8_continues(char byte) {
    return ((uint8_t)byte & 0xc0) == 0x80;
}

static inline int32_t utf8_read(const char *text) {
    const int length = utf8_length(text[0]);
    if (length == 1) return text[0];
    int32_t code_point = (uint8_t)text[0] & (0x7f >> length);
    for (int i = 1; i < length; i++) code_point = code_point << 6 | ((uint8_t)text[i] & 0x3f);
    return code_point;
}

/* The offset of the character that ends at `end` > 0. */
static inline size_t utf8_previous(const char *text, size_t end) {
    size_t start = end - 1;
    while (utf8_continues(text[start])) start--;
    return start;
}

/* As input_text, and refuses what is not valid UTF-8, naming the line. */
bool read_valid_text(Arena *arena, const char *path, Bytes *text, Error *err);
