/* A placed model as another rank of another layout would have it, for planning only. */
#pragma once

#include "model/model.h"

/* It lives as long as `arena`. Without `declared` it has only the parameters that its passes come to read. */
Model *model_sketch(Arena *arena, const Model *model, const RankLayout *layout, Segments segments, int stage,
                    bool declared);
