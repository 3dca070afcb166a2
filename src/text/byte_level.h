/* GPT-2's spelling of bytes, which byte-level vocabularies use: a printable Latin-1 byte stands for itself, and the
 * other 68 for the characters from U+0100 on, in order. */
#pragma once

#include "base/common.h"

static inline int32_t byte_to_character(uint8_t byte) {
    if (byte <= 0x20) return 0x100 + byte;
    if (byte >= 0x7f && byte <= 0xa0) return 0x121 + (byte - 0x7f);
    return byte == 0xad ? 0x143 : byte;
}

/* -1 for a character that stands for no byte. */
static inline int character_to_byte(int32_t character) {
    if (character < 0x100) return byte_to_character((uint8_t)character) == character ? character : -1;
    if (character <= 0x120) return character - 0x100;
    if (character <= 0x142) return character - 0x121 + 0x7f;
    return character == 0x143 ? 0xad : -1;
}
