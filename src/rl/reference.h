/* The model that a run's KL is measured against. */
#pragma once

#include "train/run.h"

/* --ref-load, or else what the run started from; or the copy in the checkpoint that it resumes. If that is the run's
 * own model without its adapters, it returns that model. Otherwise one that is placed, and not yet loaded. */
Model *reference_open(Arena *arena, Run *run, Error *err);

/* Does nothing to the run's own model. */
bool reference_load(const Run *run, Model *reference, Error *err);

/* Gives it the weights of the run's model. From then on the run's checkpoints hold it. */
bool reference_update(Run *run, Model *reference, Error *err);
