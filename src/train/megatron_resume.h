/* Going on with a run that Megatron began. The model has been opened from its checkpoint. */
#pragma once

#include "train/run.h"

/* Sets the run's position, and refuses a run whose optimiser or schedule is another. */
bool megatron_resume_position(Run *run, Error *err);

/* After the weights: loads their fp32 masters, the moments and the counters. */
bool megatron_resume_optimiser(Run *run, Error *err);
