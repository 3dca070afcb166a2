/* Moving values between parameters and the tensors of a WeightMap. */
#include "base/interrupt.h"
#include "formats/quantised.h"
#include "graph/adapters.h"
#include "graph/buckets.h"
#include "graph/shards.h"
#include "model/shared_output.h"
#include "model/weight_map.h"

enum { TRANSFER_ELEMENTS = 1 << 19 };

static bool has_array(const ParamStore *store, const MappedTensor *tensor, ParamArray array) {
    return array == ARRAY_MASTER || param_has_array(tensor->pieces.items[0].param, array, store->needs);
}

static bool check_indices(const StoredTensor *found, int32_t limit, Error *err) {
    DType dtype;
    if (!stored_dtype(found->type, &dtype) || (dtype != DTYPE_I32 && dtype != DTYPE_I64)) {
        return user_error(err, "%s: %s has the dtype %s; braid reads a table of indices in I32 and I64.", found->file,
                          found->name, found->type);
    }
    const int64_t count = stored_count(found);
    for (int64_t i = 0; i < count; i++) {
        float entry;
        stored_floats(found, i, 1, &entry);
        if (entry >= 0 && entry < (float)limit) continue;
        return user_error(err, "%s: row %lld of %s holds %.0f, but its entries must be 0 to %d.", found->file,
                          (long long)(i / found->shape[found->rank - 1]), found->name, entry, limit - 1);
    }
    return true;
}

static bool check_stored(Arena *arena, const StoredTensor *found, const MappedTensor *tensor, Error *err) {
    const StoredTensor *wanted = &tensor->stored;
    if (found->rank != wanted->rank ||
        memcmp(found->shape, wanted->shape, (size_t)found->rank * sizeof(int64_t)) != 0) {
        return user_error(err, "%s: %s has the shape %s, but the model's configuration gives it %s.", found->file,
                          found->name, stored_shape_text(arena, found), stored_shape_text(arena, wanted));
    }
    const int32_t index_limit = tensor->pieces.items[0].param->spec.index_limit;
    if (index_limit > 0) return check_indices(found, index_limit, err);
    DType dtype;
    if (!found->scales && !stored_float_dtype(found->type, &dtype)) {
        return user_error(err, "%s: %s has the dtype %s; braid reads weights in F32, BF16 and F16.", found->file,
                          found->name, found->type);
    }
    return true;
}

/* A walk over what a rank loads or saves of a tensor, in blocks that are consecutive in its share of a parameter. */
typedef struct Walk {
    const MappedTensor *tensor;
    ParamArray array;
    bool saving;
    int64_t pieces_begun, piece_start; /* the latter in the tensor */
    const Piece *piece;
    Extent block, left; /* of the share */
} Walk;

static bool next_block(Walk *walk) {
    while (walk->left.count == 0) {
        if (walk->pieces_begun == walk->tensor->pieces.count) return false;
        if (walk->piece) walk->piece_start += walk->piece->count;
        const Piece *piece = walk->piece = &walk->tensor->pieces.items[walk->pieces_begun++];
        const Extent held = param_held(piece->param, walk->array == ARRAY_MASTER ? ARRAY_WORKING : walk->array);
        walk->left = extent_common(share_of_extent(piece->param, (Extent){piece->first, piece->count}),
                                   walk->saving ? param_unique(piece->param) : held);
    }
    walk->block = (Extent){walk->left.first, min_i64(TRANSFER_ELEMENTS, walk->left.count)};
    walk->left = (Extent){walk->left.first + walk->block.count, walk->left.count - walk->block.count};
    return true;
}

/* The elements of the tensor that the block has from its element `index` on without a gap. */
static Extent run_in_tensor(const Walk *walk, int64_t index) {
    const Extent run = whole_run_at(walk->piece->param, walk->block.first + index);
    return (Extent){walk->piece_start + run.first - walk->piece->first, min_i64(run.count, walk->block.count - index)};
}

static void load_tensor(ParamStore *store, const MappedTensor *tensor, ParamArray array, const StoredTensor *found,
                        float *values) {
    for (Walk walk = {tensor, array}; next_block(&walk);) {
        for (int64_t done = 0; done < walk.block.count;) {
            const Extent run = run_in_tensor(&walk, done);
            stored_floats(found, run.first, run.count, values + done);
            done += run.count;
        }
        param_write(store, walk.piece->param, array, walk.block.first, walk.block.count, values);
    }
}

static const StoredTensor *find_stored(Arena *arena, const MappedTensor *tensor, const TensorSet *set,
                                       const char *where, Error *err) {
    const StoredTensor *found = tensor_set_find(set, tensor->stored.name);
    const bool ok = found ? check_stored(arena, found, tensor, err)
                          : user_error(err, "%s has no tensor %s, which the model's configuration calls for.", where,
                                       tensor->stored.name);
    return ok ? found : NULL;
}

bool map_check(const WeightMap *map, const TensorSet *set, const char *where, Error *err) {
    Arena *arena = arena_new();
    bool ok = true;
    for (int64_t i = 0; i < map->count && ok; i++)
        ok = map->items[i].is_copy || find_stored(arena, &map->items[i], set, where, err);
    arena_free(arena);
    return ok;
}

bool map_load(ParamStore *store, const WeightMap *map, ParamArray array, const TensorSet *set, const char *where,
              Error *err) {
    Arena *arena = arena_new();
    float *values = ARENA_ARRAY(arena, float, TRANSFER_ELEMENTS);
    bool ok = true;
    for (int64_t i = 0; i < map->count && ok; i++) {
        const MappedTensor *tensor = &map->items[i];
        if (tensor->is_copy || !has_array(store, tensor, array)) continue;
        const StoredTensor *found = find_stored(arena, tensor, set, where, err);
        ok = found && !interrupted(err);
        if (ok) load_tensor(store, tensor, array, found, values);
    }
    arena_free(arena);
    return ok && store->device->wait(store->device, err);
}

typedef struct Saving {
    ParamStore *store;
    const WeightMap *map;
    ParamArray array;
    float *values;
} Saving;

/* Writes the tensor to `data` as `dtype`, by way of saving->values. */
static bool read_tensor(const Saving *saving, const MappedTensor *tensor, DType dtype, char *data, Error *err) {
    ParamStore *store = saving->store;
    float *values = saving->values;
    int64_t next = 0;
    for (int64_t p = 0; p < tensor->pieces.count; p++) {
        const Piece *piece = &tensor->pieces.items[p];
        for (int64_t done = 0; done < piece->count; done += TRANSFER_ELEMENTS) {
            const int64_t first = piece->first + done, count = min_i64(TRANSFER_ELEMENTS, piece->count - done);
            if (tensor->frozen_values) {
                stored_floats(tensor->frozen_values, next, count, values);
            } else if (!param_read_whole(store, piece->param, saving->array, first, count, values, err)) {
                return false;
            }
            if (saving->array == ARRAY_MASTER && !adapters_merge(store, piece->param, first, count, values, err))
                return false;
            for (int64_t i = 0; i < count && tensor->shift != 0; i++) values[i] += tensor->shift;
            floats_to(data + (size_t)next * dtype_size(dtype), dtype, values, count);
            next += count;
        }
    }
    return true;
}

bool map_read(ParamStore *store, const MappedTensor *tensor, ParamArray array, float *values, Error *err) {
    Arena *arena = arena_new();
    float *block = ARENA_ARRAY(arena, float, min_i64(TRANSFER_ELEMENTS, stored_count(&tensor->stored)));
    const bool ok = read_tensor(&(Saving){store, NULL, array, block}, tensor, DTYPE_F32, (char *)values, err);
    arena_free(arena);
    return ok;
}

static bool produce_tensor(void *context, int64_t index, void *data, Error *err) {
    const Saving *saving = context;
    const MappedTensor *tensor = &saving->map->items[index];
    const DType dtype = stored_known_dtype(tensor->stored.type);
    return !interrupted(err) && read_tensor(saving, tensor, dtype, data, err);
}

static bool save_own_runs(const Saving *saving, SharedTensors *file, int64_t index, char *stored, Error *err) {
    const MappedTensor *tensor = &saving->map->items[index];
    const DType dtype = stored_known_dtype(tensor->stored.type);
    const size_t size = dtype_size(dtype);
    float *values = saving->values;
    for (Walk walk = {tensor, saving->array, .saving = true}; next_block(&walk);) {
        const Extent block = walk.block;
        if (!param_read(saving->store, walk.piece->param, saving->array, block.first, block.count, values, err))
            return false;
        for (int64_t i = 0; i < block.count && tensor->shift != 0; i++) values[i] += tensor->shift;
        floats_to(stored, dtype, values, block.count);
        for (int64_t done = 0; done < block.count;) {
            const Extent run = run_in_tensor(&walk, done);
            shared_tensors_put(file, index, (size_t)run.first * size, stored + (size_t)done * size,
                               (size_t)run.count * size);
            done += run.count;
        }
    }
    return true;
}

/* Each rank writes its own elements straight to their places in the file. */
static bool save_in_place(Arena *arena, const Saving *saving, const TensorSet *set, const char *path, Error *err) {
    SharedTensors *file = shared_tensors_open(arena, saving->store->mesh, path, set, err);
    if (!file) return false;
    char *stored = arena_alloc(arena, TRANSFER_ELEMENTS * sizeof(int64_t));
    bool ok = true;
    for (int64_t i = 0; i < saving->map->count && ok; i++) ok = save_own_runs(saving, file, i, stored, err);
    return shared_tensors_commit(file, ok, err);
}

bool map_save(ParamStore *store, const WeightMap *map, ParamArray array, const TensorSet *carried, const char *path,
              Error *err) {
    Arena *arena = arena_new();
    TensorSet set = {0};
    WeightMap present = {0};
    for (int64_t i = 0; i < map->count; i++) {
        if (!has_array(store, &map->items[i], array)) continue;
        LIST_PUSH(arena, present, map->items[i]);
        LIST_PUSH(arena, set, map->items[i].stored);
    }
    for (int64_t i = 0; carried && i < carried->count; i++) LIST_PUSH(arena, set, carried->items[i]);
    Saving saving = {store, &present, array, ARENA_ARRAY(arena, float, TRANSFER_ELEMENTS)};
    const bool ok = store->adapted && array == ARRAY_MASTER
                        ? shared_tensors_write(store->mesh, path, &set, produce_tensor, &saving, err)
                        : save_in_place(arena, &saving, &set, path, err);
    arena_free(arena);
    return ok;
}
