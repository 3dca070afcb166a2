/* The size of a model's caches. It holds one set at a time, which serves every generation that fits in it. */
#pragma once

#include "model/pass.h"

typedef struct CacheShape {
    int64_t slots, positions;
} CacheShape;

/* The shape to generate with: that of the caches in memory if they are large enough. Otherwise they are released. */
CacheShape caches_prepare(Model *model, CacheShape needed);

/* The pass for a batch of `tokens`, which it rounds up so that few passes serve all sizes. */
Pass *caches_pass(Model *model, CacheShape shape, Caching caching, int64_t tokens);

/* The device memory that caches of this shape take. */
size_t caches_bytes(Model *model, CacheShape shape);
