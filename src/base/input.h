/* Whole files that come from the user. Each function refuses a Git LFS pointer in the place of the content, and its
 * result lives as long as `arena`. */
#pragma once

#include "base/file.h"

/* The usual `limit`: the largest tokenizer.json that is published has some 35 MB. */
enum { MAX_TEXT_FILE_BYTES = 256 << 20 };

/* The text of a regular file as stream.h gives it, however it was saved, with a NUL after it. */
bool input_text(Arena *arena, const char *path, size_t limit, Bytes *text, Error *err);

/* As file_map, for a binary format. */
bool input_map(Arena *arena, const char *path, Bytes *bytes, Error *err);

/* The line, from 1, on which the byte at `offset` lies. */
int64_t line_at(const char *text, size_t offset);
