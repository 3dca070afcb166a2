/* metrics.jsonl: a line for each step. */
#pragma once

#include "base/json.h"

typedef struct MetricsFile {
    FILE *stream;
    const char *path;
    double earlier_seconds; /* the elapsed_seconds of the last line that was kept */
} MetricsFile;

/* Keeps the lines up to `iteration`, so that a resumed run has each step once, and opens the file for more. It is
 * closed with `arena`. */
MetricsFile *metrics_open(Arena *arena, const char *path, int64_t iteration, Error *err);

bool metrics_append(MetricsFile *file, Json *line, Error *err);
