/* What ends a run before its last step: --exit-interval, --exit-duration-in-mins and signals. */
#pragma once

#include "options/options.h"

typedef struct Stopping {
    int64_t interval; /* in steps; 0: none */
    double deadline;  /* by seconds_now; 0: none */
} Stopping;

/* The duration counts from this call. With --exit-signal-handler it catches the signals, as below. */
Stopping stopping_start(Arena *arena, const Options *options);

/* Until `arena` is freed, SIGTERM, SIGINT and SIGUSR1 ask runs to stop. A handler that the process had is still called;
 * where it had none, a second SIGINT ends it at once. `notify`, if given, is called from the handler at the first. */
void stopping_catch_signals(Arena *arena, void (*notify)(void));

/* Whether this process wants to stop, now that step `iteration` has ended. */
bool stopping_is_due(const Stopping *stopping, int64_t iteration);
