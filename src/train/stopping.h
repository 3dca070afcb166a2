/* What ends a run before its last step: --exit-interval, --exit-duration-in-mins and --exit-signal-handler. */
#pragma once

#include "options/options.h"

typedef struct Stopping {
    int64_t interval; /* in steps; 0: none */
    double deadline;  /* by seconds_now; 0: none */
} Stopping;

/* The duration counts from this call. A handler of SIGTERM stays until `arena` is freed. */
Stopping stopping_start(Arena *arena, const Options *options);

/* Whether this process wants to stop, now that step `iteration` has ended. */
bool stopping_is_due(const Stopping *stopping, int64_t iteration);
