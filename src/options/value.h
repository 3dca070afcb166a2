/* An option's value, read from text and checked against its declaration. */
#pragma once

#include "options/table.h"

typedef struct Value {
    int64_t integer; /* of an int; 0 or 1 for a switch */
    double number;
    StringList words; /* as it was written: one word, or a list's items */
} Value;

/* Copies what it keeps into `arena`. */
bool value_parse(Arena *arena, const Option *option, StringList words, Value *value, Error *err);

bool value_equal(const Option *option, const Value *a, const Value *b);

/* The caller releases it. */
Json *value_to_json(const Option *option, const Value *value);

/* "at least 1", "above 0 and at most 1". */
const char *range_in_words(Arena *arena, const char *range);
