/* What a run does about a step whose loss or gradient is not finite, and which therefore updates nothing. */
#pragma once

#include "train/run.h"

bool losses_are_finite(const Totals *totals);

/* Whether the run goes on after such a step. */
bool non_finite_is_skipped(const Run *run);

/* After each step has been reviewed. Of such a step it names the layer and the documents, in a warning or an error. */
bool non_finite_report(Run *run, const StepOutcome *outcome, Json *line, Error *err);
