#include "graph/initialise.h"

#include <math.h>

#include "base/random.h"
#include "graph/buckets.h"
#include "graph/shards.h"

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

/* Draws an extent of the share, into the master too or not. One launch takes all that is cut by columns. */
static void draw_extent(ParamStore *store, const Param *param, DrawWeights draw, Extent extent, bool with_master) {
    const bool by_columns = param->spec.shard == SHARD_COLUMNS && param->cutters->size > 1;
    const bool rounded = param->precision != DTYPE_F32;
    for (int64_t next = extent.first, end = extent.first + extent.count; next < end; next += draw.weights.count) {
        const Extent run = whole_run_at(param, by_columns ? 0 : next);
        void *working = param_element(param, ARRAY_WORKING, next);
        draw.first = run.first;
        draw.weights = (CastWeights){.master = rounded ? NULL : working,
                                     .working = {rounded ? working : NULL, param->dtype, param->precision},
                                     .count = by_columns ? end - next : min_i64(run.count, end - next)};
        if (with_master) draw.weights.master = param_element(param, ARRAY_MASTER, next);
        if (by_columns) {
            draw.run = run.count;
            draw.period = param->spec.shape[1];
            draw.skipped = next;
        }
        store->device->kernels->draw_weights(&(Launch){.device = store->device}, &draw);
    }
}

static void draw(ParamStore *store, const Param *param, uint64_t key, float deviation) {
    const DrawWeights settings = {.key = key, .deviation = deviation};
    const Extent working = param_held(param, ARRAY_WORKING);
    const Extent master = param->arrays[ARRAY_MASTER] ? param_held(param, ARRAY_MASTER) : (Extent){0};
    if (master.count < working.count) draw_extent(store, param, settings, working, false);
    draw_extent(store, param, settings, master, true);
}

void param_initialise(ParamStore *store, Param *param, uint64_t seed, InitScales scales) {
    const uint64_t key = random_key(seed, param->name);
    const Init init = param->spec.init;
    if (init == INIT_NORMAL || init == INIT_OUTPUT || init == INIT_EMBEDDING) {
        const float deviations[] = {
            [INIT_NORMAL] = scales.normal, [INIT_OUTPUT] = scales.output, [INIT_EMBEDDING] = scales.embedding};
        draw(store, param, key, deviations[init]);
        return;
    }
    const Extent held = param_held(param, ARRAY_WORKING);
    Arena *arena = arena_new();
    float *values = ARENA_ARRAY(arena, float, min_i64(held.count, PIECE_ELEMENTS));
    for (int64_t first = held.first; first < held.first + held.count; first += PIECE_ELEMENTS) {
        const int64_t count = min_i64(PIECE_ELEMENTS, held.first + held.count - first);
#pragma omp parallel for num_threads(store->device->threads) if (count > 4096)
        for (int64_t i = 0; i < count; i++) {
            values[i] = initial_value(&param->spec, key, (uint64_t)whole_run_at(param, first + i).first);
        }
        param_write(store, param, ARRAY_MASTER, first, count, values);
    }
    arena_free(arena);
}
