/* Files without a name, for what may not fit in memory. They vanish however the process ends. */
#pragma once

#include "base/file.h"

/* Open for writing and reading until `arena` is freed. With a NULL `directory` the file is in memory. */
FILE *scratch_open(Arena *arena, const char *directory, Error *err);

/* Appends all that was written to `scratch`. False, with errno set, if a write to either has failed. */
bool scratch_copy(FILE *scratch, FILE *destination);

/* Maps all that was written to `scratch`, read-only, for as long as `arena` lives. False, with errno set, if not. */
bool scratch_map(Arena *arena, FILE *scratch, Bytes *bytes);
