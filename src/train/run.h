/* A training run. run_setup.c and run.c have what serves any objective; loop_setup.c and loop.c make `train` of it, as
 * rl/ makes `rl`. */
#pragma once

#include "train/checkpoint.h"
#include "train/dashboard.h"
#include "train/forecast.h"
#include "train/metrics.h"
#include "train/run_data.h"
#include "train/schedule.h"
#include "train/starts.h"
#include "train/step.h"
#include "train/stopping.h"

#define RUN_OPTIONS_FILE "run.json"

typedef struct Run {
    const Options *options;
    Model *model;
    Model *reference; /* optional: a second model that changes, and so belongs in checkpoints */
    Starts starts;
    RunData data;
    Schedule schedule;
    Stepper *stepper;
    Optimiser *optimiser;
    RunIdentity identity;
    RunPosition position;
    MetricsFile *metrics; /* optional */
    Saver *saver;         /* with --save */
    Dashboard *dashboard;
    StepFacts latest; /* of the last step that was recorded */
    Stopping stopping;
    Forecast forecast;
    size_t peak_bytes;
    int64_t first_iteration;  /* of this process */
    int64_t non_finite_steps; /* the latest, in a row */
} Run;

/* Checks the flags and files, plans the memory, and loads the model or the checkpoint to resume. All of it lives as
 * long as `arena`. It writes resolved values into `options`. */
Run *run_open(Arena *arena, Options *options, Error *err);

/* Is given each step's line of metrics. Returning false ends the run there, after a checkpoint. */
typedef bool (*StepObserver)(Json *metrics, void *context);

/* Trains to the end, and then exports the model; or to --exit-interval. */
bool run_train(Run *run, StepObserver observer, void *context, Error *err);

/* The parts of those two that serve a run of any objective, in their order. Between the first two, the caller places
 * the model and sets data.length and the schedule. */
Run *run_open_model(Arena *arena, Options *options, Error *err);
bool run_identify(Arena *arena, Run *run, uint64_t data_fingerprint, Error *err);
bool run_load_state(Arena *arena, Run *run, Error *err);
bool run_open_outputs(Arena *arena, Run *run, Error *err);

/* Refuses the run, whose `peak_bytes` are too many. */
bool run_report_no_room(const Run *run, size_t free_bytes, const char *mend, Error *err);

/* Logs the model and the device. */
void run_announce_model(const Run *run);

/* What is asked of a step's batch, on all ranks, if its loss or gradient is not finite. */
typedef struct StepBatch {
    bool (*name_documents)(void *context, Arena *arena, StringList *places, Error *err);
    bool (*repeat)(void *context, Error *err); /* queues its gradient again */
    void *context;
} StepBatch;

/* What a step did, up to and including optimiser_step. */
typedef struct StepOutcome {
    const Pass *pass; /* that it trained with */
    Totals totals;
    StepRates rates;
    double loss_scale, norm;
    int64_t rows, scheduled_rows; /* by which it advances the data and the schedule */
    double started;               /* seconds */
    StepBatch batch;
} StepOutcome;

/* Advances the position, lets the layers review the step, and adds the metrics that every run has.
 * It fails if the step was not finite, unless such steps are skipped. */
bool run_record_step(Run *run, const StepOutcome *outcome, Json *line, Error *err);

/* Before the first step, and after each that ends a unit of work, to log the time expected. */
void run_start_forecast(Run *run);
void run_update_forecast(Run *run);

/* Adds the time since the run `started`, appends the line to the run's metrics and its dashboard, and looks in on a
 * checkpoint that is being written. */
bool run_write_metrics(Run *run, Json *line, double started, Error *err);

/* After a step: whether any rank has been `asked` to stop, or has met a limit or a signal. */
bool run_should_stop(const Run *run, bool asked);

/* Puts the reports on the disk, and with --save starts a checkpoint in the background: see saver.h. */
bool run_save(Run *run, Error *err);

/* Waits for the last checkpoint, and exports the model of a `finished` run. */
bool run_close(const Run *run, bool finished, Error *err);
