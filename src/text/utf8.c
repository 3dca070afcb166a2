#include "text/utf8.h"

#include <string.h>

#include "base/input.h"

Utf8Step utf8_step(const char *text, size_t size) {
    const uint8_t first = (uint8_t)text[0];
    if (first < 0xc2 || first > 0xf4) return (Utf8Step){.length = 1, .valid = first < 0x80};
    /* The range of the second byte is what excludes overlong forms, surrogates and too large values. */
    uint8_t low = 0x80;
    uint8_t high = 0xbf;
    if (first == 0xe0) low = 0xa0;
    if (first == 0xf0) low = 0x90;
    if (first == 0xed) high = 0x9f;
    if (first == 0xf4) high = 0x8f;
    const int length = utf8_length(text[0]);
    for (int i = 1; i < length; i++) {
        if ((size_t)i == size) return (Utf8Step){.length = i, .unfinished = true};
        const uint8_t byte = (uint8_t)text[i];
        if (byte < low || byte > high) return (Utf8Step){.length = i};
        low = 0x80;
        high = 0xbf;
    }
    return (Utf8Step){.length = length, .valid = true};
}

size_t ascii_length(Bytes text) {
    size_t at = 0;
    for (; at + sizeof(uint64_t) <= text.size; at += sizeof(uint64_t)) {
        uint64_t eight;
        memcpy(&eight, text.data + at, sizeof eight);
        if (eight & 0x8080808080808080ULL) break;
    }
    while (at < text.size && (uint8_t)text.data[at] < 0x80) at++;
    return at;
}

size_t utf8_valid_length(Bytes text) {
    size_t at = 0;
    while (at < text.size) {
        if ((uint8_t)text.data[at] < 0x80) {
            at += ascii_length(bytes_between(text, at, text.size));
            continue;
        }
        const Utf8Step step = utf8_step(text.data + at, text.size - at);
        if (!step.valid) break;
        at += (size_t)step.length;
    }
    return at;
}

int utf8_write(char *out, int32_t code_point) {
    static const uint8_t marks[] = {0, 0, 0xc0, 0xe0, 0xf0};
    const int length = 1 + (code_point >= 0x80) + (code_point >= 0x800) + (code_point >= 0x10000);
    for (int i = length - 1; i > 0; i--) {
        out[i] = (char)(0x80 | (code_point & 0x3f));
        code_point >>= 6;
    }
    out[0] = (char)(marks[length] | code_point);
    return length;
}

bool read_valid_text(Arena *arena, const char *path, Bytes *text, Error *err) {
    if (!input_text(arena, path, MAX_TEXT_FILE_BYTES, text, err)) return false;
    const size_t valid = utf8_valid_length(*text);
    return valid == text->size ||
           user_error(err, "%s:%lld: the byte 0x%02X is not UTF-8.\nSave the file as UTF-8, for example with iconv.",
                      path, (long long)line_at(text->data, valid), (uint8_t)text->data[valid]);
}
