/* Reads a regular expression in the dialect of tokenizer.json (Oniguruma's), and refuses whatever PCRE2 would take
 * differently or would look behind the start of a match for. */
#pragma once

#include "base/file.h"

typedef struct CodeRange {
    int32_t first, last;
} CodeRange;

/* A union of its fields, or the complement of that. */
typedef struct CharacterSet {
    uint32_t categories;    /* a bit for each general category */
    unsigned with, without; /* the characters that have, or lack, one of these UnicodeProperty flags */
    LIST(CodeRange) ranges;
    bool negated;
} CharacterSet;

/* One character from `set`, or else a piece of PCRE2's syntax that names no character. */
typedef struct PatternItem {
    const char *syntax;
    CharacterSet set;
} PatternItem;

typedef LIST(PatternItem) Pattern;

/* `source` is valid UTF-8. Beyond the dialect, \p{Numeric} is the class of the Digits pre-tokenizer. */
bool pattern_parse(Arena *arena, const char *source, Pattern *pattern, Error *err);

/* The source of a pattern that matches just `text`. */
const char *pattern_quote(Arena *arena, Bytes text);

/* `properties` are those of `code_point`. */
bool character_set_has(const CharacterSet *set, int32_t code_point, unsigned properties);
