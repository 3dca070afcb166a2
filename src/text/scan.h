/* Walks JSON text in place. The vocabulary and the merges are read this way: as json-c's objects they would take a
 * second to build and free, and its keys end at a NUL. */
#pragma once

#include "base/file.h"

/* Each function skips white space, and takes what it names from the front of `*rest` if that comes next. */
bool scan_mark(Bytes *rest, char mark);

/* `*value` is valid UTF-8, and lies in the scanned text or in `arena`. */
bool scan_string(Arena *arena, Bytes *rest, Bytes *value);

/* A whole number below `limit`. */
bool scan_number(Bytes *rest, int32_t limit, int32_t *value);

/* The text of a member's value, found by counting brackets and not checked; no data if there is none. */
Bytes scan_member(Bytes object, const char *key);

/* At least the number of items in an object or a list. */
size_t scan_count(Bytes value);
