/* What `plan --gpus` adds: the layouts that fit, fastest first. */
#pragma once

#include "train/planning/search.h"

Json *layouts_json(const Proposals *proposals, const Workload *work, int64_t seq_length);
void print_layouts(Arena *arena, const Proposals *proposals, const Workload *work, int64_t seq_length);
