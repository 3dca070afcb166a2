/* The time that a run is expected to take, from the pace of its own first steps. */
#pragma once

#include "base/common.h"

/* A moment between two steps. Work is counted in rows where their total is known, since a batch may grow. */
typedef struct Milestone {
    double seconds;
    int64_t step, work;
} Milestone;

/* Starts zeroed. */
typedef struct Forecast {
    Milestone start, warm; /* before and after this process's first step, which also pays for warming up */
    Milestone end;         /* its time is what is sought */
    bool given;
} Forecast;

/* Logs the expected time once: when enough steps have been timed, or at the end. */
void forecast_update(Forecast *forecast, Milestone now);
