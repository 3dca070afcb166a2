/* Short strings, such as names and flags, and lists of them. */
#pragma once

#include "base/arena.h"

typedef LIST(const char *) StringList;

bool text_starts_with(const char *text, const char *prefix);
bool text_ends_with(const char *text, const char *suffix);

/* Spaces, tabs and line ends part the words of a text. Both take a NULL text. */
StringList words_of(Arena *arena, const char *text);
bool words_include(const char *text, const char *word);

const char *words_joined(Arena *arena, StringList words, const char *separator);
bool string_list_has(StringList list, const char *name);
