/* A file of JSON lines that a run may still be writing. */
#pragma once

#include "base/json.h"

typedef struct Line {
    Bytes text;
    int64_t number; /* from 1 */
} Line;

typedef LIST(Line) Lines;

/* Leaves out blank lines, and a last one that is half written. */
bool lines_read(Arena *arena, const char *path, Lines *lines, Error *err);

/* Parses the line and gives it to `use`. An error gains the line's place. */
bool line_use(const char *path, Line line, bool (*use)(Json *json, void *context, Error *err), void *context,
              Error *err);

/* Refuses an object whose format_version is not `known`. */
bool check_format_version(const Json *object, int known, Error *err);
