/* The part of rollouts.jsonl that a page shows. */
#pragma once

#include "base/json.h"

/* Appends to `samples` rollouts that are evenly spaced from the first to the last, each {iteration, rollout, prompt,
 * label, responses: [{text, tokens, reward}]}. A long text loses its middle. */
bool samples_read(Arena *arena, const char *path, Json *samples, Error *err);
