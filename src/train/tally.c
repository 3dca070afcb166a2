#include "train/tally.h"

#include "graph/buckets.h"

enum { BLOCK_ELEMENTS = 1 << 20 };

bool tally_own_part(ParamStore *params, const Param *param, ParamArray array, ArrayTally *tally, Error *err) {
    const Extent own = param_unique(param);
    Arena *arena = arena_new();
    float *block = ARENA_ARRAY(arena, float, min_i64(BLOCK_ELEMENTS, own.count));
    bool ok = true;
    for (int64_t done = 0; done < own.count && ok; done += BLOCK_ELEMENTS) {
        const int64_t count = min_i64(BLOCK_ELEMENTS, own.count - done);
        ok = param_read(params, param, array, own.first + done, count, block, err);
        for (int64_t i = 0; i < count; i++) {
            tally->squares += (double)block[i] * block[i];
            tally->zeros += block[i] == 0;
        }
    }
    arena_free(arena);
    return ok;
}

bool tally_array(ParamStore *params, ParamArray array, ArrayTally *tally, Error *err) {
    ArrayTally own = {0};
    bool ok = true;
    for (int64_t b = 0; b < params->buckets.count && ok; b++) {
        const Bucket *bucket = params->buckets.items[b];
        for (int64_t i = 0; i < bucket->params.count && ok; i++) {
            const Param *param = bucket->params.items[i];
            ok = param->frozen || tally_own_part(params, param, array, &own, err);
        }
    }
    Group *all = mesh_group(params->mesh, AXES_ALL);
    if (!host_agree(all, ok, err)) return false;
    double sums[] = {own.squares, own.zeros};
    host_sum(all, sums, COUNT(sums));
    *tally = (ArrayTally){sums[0], sums[1]};
    return true;
}
