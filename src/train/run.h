/* A training run: setting it up (run_setup.c) and its loop (run.c). */
#pragma once

#include "train/checkpoint.h"
#include "train/metrics.h"
#include "train/run_data.h"
#include "train/schedule.h"
#include "train/step.h"

typedef struct Run {
    const Options *options;
    Model *model;
    RunData data;
    Schedule schedule;
    Stepper *stepper;
    Optimiser *optimiser;
    RunIdentity identity;
    RunPosition position;
    MetricsFile *metrics; /* optional */
    size_t peak_bytes;
    int64_t first_iteration; /* of this process */
} Run;

/* Checks the flags and files, plans the memory, and loads the model or the checkpoint to resume. All of it lives as
 * long as `arena`. It writes resolved values into `options`. */
Run *run_open(Arena *arena, Options *options, Error *err);

/* Is given each step's line of metrics. Returning false ends the run there, after a checkpoint. */
typedef bool (*StepObserver)(Json *metrics, void *context);

/* Trains to the end, and then exports the model; or to --exit-interval. */
bool run_train(Run *run, StepObserver observer, void *context, Error *err);
