/* Ranks with batches of their own may still meet inside a pass, to use each other's experts or weights. They must then
 * run the same passes in the same order, padding those for which they have less or nothing. */
#pragma once

#include "model/model.h"

enum { LOCKSTEP_SIZES = 3 };

/* Raises each of up to LOCKSTEP_SIZES sizes to the largest among the ranks that meet this one. `training` passes may
 * pool their routers' counts too, so there all meet. */
void lockstep_agree(const Model *model, bool training, int64_t *sizes, int count);
