/* A long-lived child process that reads and writes lines. Its standard error is ours. Not thread-safe. */
#pragma once

#include "base/file.h"

typedef struct Child Child;

/* Runs `arguments[0]`, looked for on PATH. `settings` ("NAME=VALUE") join its environment; both lists end with NULL,
 * and `settings` may be NULL. Messages call it `name`. Freeing `arena` closes its input, gives it a moment to finish,
 * and then kills it and all that it started. */
Child *child_start(Arena *arena, const char *name, const char *const *arguments, const char *const *settings,
                   Error *err);

/* Queues a line, to which it adds "\n". It never waits, so any number may be sent before the first answer is read. */
void child_send(Child *child, Bytes line);

/* Writes what is queued while it waits for the next line, which has a NUL in place of its "\n" and is valid until the
 * next call. The child's ending first, or silence for `seconds` (which may be INFINITY), is the user's error. */
bool child_receive(Child *child, double seconds, Bytes *line, Error *err);
