/* A run's progress on standard error: a bar on a terminal, and otherwise a line every --log-interval steps. */
#pragma once

#include "train/run.h"

typedef struct Progress {
    const Run *run;
    int64_t first, last;   /* steps */
    double started, shown; /* seconds */
    bool on_terminal;
} Progress;

Progress progress_start(const Run *run);

/* A StepObserver, whose context is a Progress. */
bool progress_show(Json *metrics, void *context);
