/* TensorBoard's event files, with scalars only. */
#pragma once

#include "base/file.h"

typedef struct EventFile EventFile;

/* Cuts the earlier files of the run that `owner` stands for, at their first event past `step` or not whole. A tag that
 * ends in `other_axis` does not count in steps, and follows an event that does. */
bool events_rewind(const char *directory, const char *owner, int64_t step, const char *other_axis, Error *err);

/* Starts a new file in the directory, which it creates. It is closed with `arena`. */
EventFile *events_open(Arena *arena, const char *directory, const char *owner, Error *err);

void events_add(EventFile *file, const char *tag, int64_t step, double value);

/* Lets a reader see what has been added, and reports a write that has failed. */
bool events_flush(EventFile *file, Error *err);

/* The same, and puts it on the disk. */
bool events_sync(EventFile *file, Error *err);
