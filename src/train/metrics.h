/* metrics.jsonl: a line for each step. */
#pragma once

#include "base/json.h"
#include "data/row.h"

#define METRICS_FILE "metrics.jsonl"

typedef struct MetricsFile {
    FILE *stream;
    const char *path;
    double earlier_seconds; /* the elapsed_seconds of the last line that was kept */
} MetricsFile;

/* Keeps the lines up to `iteration`, so that a resumed run has each step once, and opens the file for more. It is
 * closed with `arena`. */
MetricsFile *metrics_open(Arena *arena, const char *path, int64_t iteration, Error *err);

bool metrics_append(MetricsFile *file, Json *line, Error *err);
bool metrics_sync(MetricsFile *file, Error *err);

/* Adds mtp_loss, the means of losses[1..depths], if there are depths. */
void add_mtp_losses(Json *line, const Loss *losses, int depths);
