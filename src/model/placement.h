/* Lays a model out over ranks. */
#pragma once

#include "model/segments.h"

bool config_has_experts(const ModelConfig *config);

/* Refuses a layout that the model's layers cannot be divided by. */
bool placement_check(const ModelConfig *config, const RankLayout *layout, Error *err);

/* The layout that the options ask for on `ranks` processes (0: the fewest), checked, and its pipeline's segments. */
bool placement_resolve(Arena *arena, const Options *options, const ModelConfig *config, int ranks, RankLayout *layout,
                       Segments *segments, Error *err);

/* Tells every parameter its unit, and whether this rank's stage has it. */
void placement_assign_params(const Segments *segments, const ModelConfig *config, ParamStore *store);
