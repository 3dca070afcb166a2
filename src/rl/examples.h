/* rollouts.jsonl: a few responses of each rollout, for people to read. docs/report.md has the format. */
#pragma once

#include "rl/trainer.h"

#define EXAMPLES_FILE "rollouts.jsonl"
enum { EXAMPLES_VERSION = 1 };

/* Sets the trainer's `examples` on rank 0, given --save and a --log-responses above 0. */
bool examples_open(Arena *arena, Trainer *trainer, Error *err);

/* Appends responses to the rollout's first prompt, evenly spaced from the best reward to the worst. It follows the
 * rollout's last step, and does nothing without the file. */
bool examples_append(Arena *arena, const Trainer *trainer, const Rollout *rollout, Error *err);
