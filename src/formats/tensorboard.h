/* TensorBoard's event files, with scalars only. */
#pragma once

#include "base/file.h"

typedef struct EventFile EventFile;

/* Starts a new file in the directory, which it creates. It is closed with `arena`. */
EventFile *events_open(Arena *arena, const char *directory, Error *err);

void events_add(EventFile *file, const char *tag, int64_t step, double value);

/* Lets a reader see what has been added, and reports a write that has failed. */
bool events_flush(EventFile *file, Error *err);
