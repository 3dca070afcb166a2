/* --use-checkpoint-opt-param-scheduler: the run takes its schedule from the checkpoint that it goes on from. The run's
 * identity then states that schedule, so its own checkpoints hand it on. */
#pragma once

#include "train/run.h"

/* Replaces the schedule's options in the run's identity by those among `saved`. */
void adopt_schedule_options(Run *run, const Json *saved);

/* Each sets run->schedule. The first follows adopt_schedule_options. */
bool adopt_own_schedule(Arena *arena, Run *run, const Checkpoint *checkpoint, Error *err);
bool adopt_megatron_schedule(Arena *arena, Run *run, Error *err);
