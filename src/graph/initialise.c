#include "graph/initialise.h"

#include <math.h>

#include "base/random.h"

enum { PIECE_ELEMENTS = 1 << 22 };

/* For the small parameters, whose values the host works out. */
static float initial_value(const ParamSpec *spec, uint64_t key, uint64_t index) {
    switch (spec->init) {
    case INIT_ONES: return 1;
    case INIT_UNIFORM: return spec->bound * (float)(2 * random_uniform(key, index) - 1);
    case INIT_A_LOG: return (float)log(1 + 15 * random_uniform(key, index));
    case INIT_DT_BIAS: return (float)log(expm1(0.001 * pow(100, random_uniform(key, index))));
    case INIT_CYCLIC: {
        const uint64_t columns = (uint64_t)spec->shape[1];
        return (float)((index / columns + index % columns) % (uint64_t)spec->index_limit);
    }
    default: return 0;
    }
}

void param_initialise(ParamStore *store, Param *param, uint64_t seed, InitScales scales) {
    const uint64_t key = random_key(seed, param->name);
    const Init init = param->spec.init;
    if (init == INIT_NORMAL || init == INIT_OUTPUT || init == INIT_EMBEDDING) {
        const float deviations[] = {
            [INIT_NORMAL] = scales.normal, [INIT_OUTPUT] = scales.output, [INIT_EMBEDDING] = scales.embedding};
        const CastWeights weights = {param->arrays[ARRAY_MASTER], param_working_copy(param), param->count};
        store->device->kernels->draw_weights(&(Launch){.device = store->device},
                                             &(DrawWeights){weights, key, deviations[init]});
        return;
    }
    Arena *arena = arena_new();
    float *values = ARENA_ARRAY(arena, float, min_i64(param->count, PIECE_ELEMENTS));
    for (int64_t first = 0; first < param->count; first += PIECE_ELEMENTS) {
        const int64_t count = min_i64(PIECE_ELEMENTS, param->count - first);
#pragma omp parallel for num_threads(store->device->threads) if (count > 4096)
        for (int64_t i = 0; i < count; i++) values[i] = initial_value(&param->spec, key, (uint64_t)(first + i));
        param_write(store, param, ARRAY_MASTER, first, count, values);
    }
    arena_free(arena);
}
