#include "graph/params.h"

#include "base/random.h"
#include "graph/buckets.h"
#include "graph/shards.h"

static void release_store(void *resource) {
    ParamStore *store = resource;
    if (store->memory) store->device->release(store->device, store->memory);
}

ParamStore *params_new(Arena *arena, Device *device, DType precision) {
    ParamStore *store = ARENA_NEW(arena, ParamStore);
    *store = (ParamStore){.arena = arena, .device = device, .mesh = mesh_alone(arena, device), .precision = precision};
    store->activations = device->is_host ? DTYPE_F32 : precision;
    arena_defer(arena, release_store, store);
    return store;
}

/* Where the parameter of that name is, or would go. */
static Param **slot_of(const ParamStore *store, const char *name) {
    const uint64_t slots = (uint64_t)store->slot_count;
    uint64_t slot = random_key(0, name) % slots;
    while (store->slots[slot] && strcmp(store->slots[slot]->name, name) != 0) slot = (slot + 1) % slots;
    return &store->slots[slot];
}

Param *params_find(const ParamStore *store, const char *name) {
    return store->slots ? *slot_of(store, name) : NULL;
}

static void add_param(ParamStore *store, Param *param) {
    if (2 * (store->list.count + 1) > store->slot_count) {
        store->slot_count = 8 * (store->list.count + 1);
        store->slots = ARENA_ARRAY(store->arena, Param *, store->slot_count);
        for (int64_t i = 0; i < store->list.count; i++)
            *slot_of(store, store->list.items[i]->name) = store->list.items[i];
    }
    *slot_of(store, param->name) = param;
    LIST_PUSH(store->arena, store->list, param);
}

Param *params_declare(ParamStore *store, const char *name, const ParamSpec *spec) {
    Param *param = params_find(store, name);
    if (param) return param;
    REQUIRE(!store->memory);

    param = ARENA_NEW(store->arena, Param);
    *param = (Param){.name = arena_strdup(store->arena, name), .spec = *spec, .count = 1};
    param->spec.rows.items = arena_copy(store->arena, spec->rows.items, (size_t)spec->rows.count * sizeof(Section));
    for (int i = 0; i < spec->rows.count; i++) param->spec.shape[0] += spec->rows.items[i].size;
    while (param->rank < MAX_PARAM_RANK && param->spec.shape[param->rank] > 0) {
        param->count *= param->spec.shape[param->rank++];
    }
    REQUIRE(param->rank > 0);
    param->count *= max_i64(1, spec->stacked);

    param->precision = spec->fp32 ? DTYPE_F32 : store->precision;
    param->dtype = spec->fp32 || spec->as_array || param->rank == 1 ? DTYPE_F32 : store->activations;
    if (spec->index_limit > 0) param->precision = param->dtype = DTYPE_I32;
    param->frozen = spec->untrained;
    param->decays = param->rank > 1 || (spec->role == ROLE_QK_NORM && store->qk_norms_decay);
    param->by_muon = store->muon && param->rank == 2 && spec->muon != MUON_NEVER && spec->role != ROLE_VOCABULARY;
    param_find_share(store, param);
    add_param(store, param);
    return param;
}

void param_carry(Param *param) {
    param->frozen = param->carried = true;
    param->precision = param->dtype = DTYPE_F32;
}

int64_t params_count(const ParamStore *store) {
    int64_t count = 0;
    for (int64_t i = 0; i < store->list.count; i++) {
        const Param *param = store->list.items[i];
        if (!param->spec.untrained && !param->is_adapter) count += param->count;
    }
    return count;
}

int64_t params_active_count(const ParamStore *store) {
    int64_t count = 0;
    for (int64_t i = 0; i < store->list.count; i++) {
        const Param *param = store->list.items[i];
        if (param->spec.untrained || param->carried || param->is_adapter) continue;
        const int experts = param->spec.stacked;
        count += experts > 0 ? param->count / experts * param->spec.stacked_active : param->count;
    }
    return count;
}

bool param_goes_stale(const Param *param) {
    return param->rank == 2 && !param->spec.as_array && !param->is_adapter &&
           param->bucket->sharding < SHARDS_GRADIENTS;
}

void param_settle_gradient(const ParamStore *store, Param *param) {
    if (!param->gradient_stale) return;
    store->device->clear(store->device, param->arrays[ARRAY_GRADIENT], (size_t)param->share_count * sizeof(float));
    param->gradient_stale = false;
}

void params_settle_gradients(const ParamStore *store) {
    for (int64_t i = 0; i < store->list.count; i++) param_settle_gradient(store, store->list.items[i]);
}

WorkingCopy param_working_copy(const Param *param) {
    const Extent master = param_held(param, param->arrays[ARRAY_MASTER] ? ARRAY_MASTER : ARRAY_WORKING);
    void *data = param->precision == DTYPE_F32 ? NULL : param_element(param, ARRAY_WORKING, master.first);
    return (WorkingCopy){.data = data, .dtype = param->dtype, .precision = param->precision};
}

void add_floats(Device *device, float *y, const float *x, int64_t count, float scale) {
    enum { ROW = 1024 };
    const Extent parts[] = {{0, count / ROW * ROW}, {count / ROW * ROW, count % ROW}};
    for (const Extent *part = parts; part < parts + COUNT(parts); part++) {
        if (part->count == 0) continue;
        const int64_t cols = min_i64(ROW, part->count);
        const Matrix sum = matrix_dense(y + part->first, part->count / cols, cols, DTYPE_F32);
        const Matrix term = matrix_dense(x ? (float *)x + part->first : NULL, sum.rows, cols, DTYPE_F32);
        device->kernels->combine(&(Launch){.device = device}, &(Combine){sum, term, sum, scale});
    }
}

void param_scale_rows(ParamStore *store, Param *param, int64_t first, int64_t count, float factor) {
    REQUIRE(param->rank == 2 && first + count <= param->spec.shape[0]);
    const int64_t cols = param->spec.shape[1];
    const Extent extent =
        extent_common(share_of_extent(param, (Extent){first * cols, count * cols}), param_held(param, ARRAY_MASTER));
    if (extent.count > 0)
        add_floats(store->device, param_element(param, ARRAY_MASTER, extent.first), NULL, extent.count, factor);
}

void param_refresh(ParamStore *store, Param *param) {
    if (param->elsewhere) return;
    const CastWeights cast = {param->arrays[ARRAY_MASTER], param_working_copy(param),
                              param_held(param, ARRAY_MASTER).count};
    if (cast.count > 0) store->device->kernels->cast_weights(&(Launch){.device = store->device}, &cast);
    bucket_start_refresh(param->bucket);
    ticket_await(&param->bucket->weights);
}

static void write_rounded(Device *device, Param *param, int64_t first, int64_t count, const float *values) {
    enum { BLOCK = 4096 };
    const size_t element = dtype_size(param->dtype);
    Arena *arena = arena_new();
    char *rounded = arena_alloc(arena, (size_t)count * element);
#pragma omp parallel for num_threads(device->threads) if (count > 16L * BLOCK)
    for (int64_t start = 0; start < count; start += BLOCK) {
        const int64_t length = min_i64(BLOCK, count - start);
        float block[BLOCK];
        for (int64_t i = 0; i < length; i++) block[i] = round_to_dtype(values[start + i], param->precision);
        floats_to(rounded + (size_t)start * element, param->dtype, block, length);
    }
    device->upload(device, param_element(param, ARRAY_WORKING, first), rounded, (size_t)count * element);
    arena_free(arena);
}

void param_write(ParamStore *store, Param *param, ParamArray array, int64_t first, int64_t count, const float *values) {
    Device *device = store->device;
    REQUIRE(array != ARRAY_WORKING);
    if (array == ARRAY_GRADIENT) param_settle_gradient(store, param);
    const Extent held = extent_common((Extent){first, count}, param_held(param, array));
    if (held.count > 0 && param->arrays[array] && (array != ARRAY_MASTER || param->precision != DTYPE_F32)) {
        device->upload(device, param_element(param, array, held.first), values + (held.first - first),
                       (size_t)held.count * sizeof(float));
    }
    const Extent working = extent_common((Extent){first, count}, param_held(param, ARRAY_WORKING));
    if (array != ARRAY_MASTER || working.count == 0) return;
    values += working.first - first;
    if (param->precision == DTYPE_F32) {
        device->upload(device, param_element(param, ARRAY_WORKING, working.first), values,
                       (size_t)working.count * sizeof(float));
    } else {
        write_rounded(device, param, working.first, working.count, values);
    }
}

bool param_read(ParamStore *store, const Param *param, ParamArray array, int64_t first, int64_t count, float *values,
                Error *err) {
    Device *device = store->device;
    const float *source = param_element(param, array, first);
    REQUIRE(array != ARRAY_WORKING && (source || array == ARRAY_MASTER));
    if (array == ARRAY_GRADIENT) params_settle_gradients(store);
    if (source) {
        device->download(device, values, source, (size_t)count * sizeof(float));
        return device->wait(device, err);
    }
    const size_t bytes = (size_t)count * dtype_size(param->dtype);
    Arena *arena = arena_new();
    void *stored = arena_alloc(arena, bytes);
    device->download(device, stored, param_element(param, ARRAY_WORKING, first), bytes);
    const bool ok = device->wait(device, err);
    floats_from(values, stored, param->dtype, count);
    arena_free(arena);
    return ok;
}
