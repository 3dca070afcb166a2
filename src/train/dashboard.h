/* A run's metrics as Megatron reports them: its lines of the log, its TensorBoard scalars, its golden values. */
#pragma once

#include "options/options.h"

typedef struct Dashboard Dashboard;

/* What a step's line of metrics does not say. */
typedef struct StepFacts {
    int64_t iteration, last_iteration, rows, consumed_rows;
    double seconds;
    double next_rate, loss_scale; /* after the step, which is when Megatron reads them */
} StepFacts;

/* For a run that has done `iteration` steps on `ranks` processes. Only the one that `writes` has files. */
Dashboard *dashboard_open(Arena *arena, const Options *options, int64_t iteration, int ranks, bool writes, Error *err);

/* Takes in a step. A step whose metrics have no lm_loss is reported without one. */
bool dashboard_add(Dashboard *dashboard, const Json *metrics, const StepFacts *facts, Error *err);

/* Takes in a validation that follows no step. */
bool dashboard_add_validation(Dashboard *dashboard, const Json *metrics, const StepFacts *facts, Error *err);

/* Logs the iteration line, if the latest step is due one, and the line of its validation, if it had one. */
void dashboard_log(const Dashboard *dashboard);

/* Puts the events and the golden values so far on the disk. */
bool dashboard_save(const Dashboard *dashboard, Error *err);
