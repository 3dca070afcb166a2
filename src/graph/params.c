#include "graph/params.h"

#include "base/log.h"
#include "base/random.h"

static void release_store(void *resource) {
    ParamStore *store = resource;
    if (store->memory) store->device->release(store->device, store->memory);
}

ParamStore *params_new(Arena *arena, Device *device, DType precision) {
    ParamStore *store = ARENA_NEW(arena, ParamStore);
    *store = (ParamStore){.arena = arena, .device = device, .precision = precision};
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

/* 0 for an array that takes no memory of its own. */
static size_t array_bytes(const Param *param, ParamArray array, ParamNeeds needs) {
    const bool updated = needs == NEED_OPTIMISER && !param->frozen;
    bool present = updated;
    if (array == ARRAY_WORKING) present = true;
    if (array == ARRAY_MASTER) present = updated && param->precision != DTYPE_F32;
    if (array == ARRAY_SECOND_MOMENT) present = updated && !param->by_muon;
    if (array == ARRAY_GRADIENT) present = needs >= NEED_GRADIENTS && !param->frozen;
    const size_t element = dtype_size(array == ARRAY_WORKING ? param->dtype : DTYPE_F32);
    return present ? (size_t)round_up(param->count * (int64_t)element, DEVICE_ALIGNMENT) : 0;
}

size_t params_bytes(const ParamStore *store, ParamNeeds needs) {
    size_t bytes = 0;
    for (ParamArray array = 0; array < PARAM_ARRAYS; array++) {
        for (int64_t i = 0; i < store->list.count; i++) bytes += array_bytes(store->list.items[i], array, needs);
    }
    return bytes;
}

bool params_allocate(ParamStore *store, ParamNeeds needs, Error *err) {
    REQUIRE(!store->memory);
    const size_t total = params_bytes(store, needs);
    store->memory = total <= store->device->memory_bytes ? store->device->allocate(store->device, total) : NULL;
    if (!store->memory) {
        return user_error(err, "the parameters need %s, but %s has %s free.", human_bytes((double)total).text,
                          store->device->description, human_bytes((double)store->device->memory_bytes).text);
    }
    char *next = store->memory;
    for (ParamArray array = 0; array < PARAM_ARRAYS; array++) {
        char *start = next;
        for (int64_t i = 0; i < store->list.count; i++) {
            Param *param = store->list.items[i];
            const size_t bytes = array_bytes(param, array, needs);
            if (bytes > 0) param->arrays[array] = next;
            /* So that a resumed run's first step takes the same kernels as any other. */
            if (array == ARRAY_GRADIENT) param->gradient_stale = bytes > 0 && param_goes_stale(param);
            if (array == ARRAY_MASTER && param->precision == DTYPE_F32)
                param->arrays[array] = param->arrays[ARRAY_WORKING];
            next += bytes;
        }
        if (array != ARRAY_GRADIENT) continue;
        store->gradients = (float *)start;
        store->gradient_count = (next - start) / (int64_t)sizeof(float);
    }
    return true;
}

bool param_goes_stale(const Param *param) {
    return param->rank == 2 && !param->spec.as_array && !param->is_adapter;
}

void param_settle_gradient(const ParamStore *store, Param *param) {
    if (!param->gradient_stale) return;
    store->device->clear(store->device, param->arrays[ARRAY_GRADIENT], (size_t)param->count * sizeof(float));
    param->gradient_stale = false;
}

void params_settle_gradients(const ParamStore *store) {
    for (int64_t i = 0; i < store->list.count; i++) param_settle_gradient(store, store->list.items[i]);
}

WorkingCopy param_working_copy(const Param *param) {
    void *data = param->precision == DTYPE_F32 ? NULL : param->arrays[ARRAY_WORKING];
    return (WorkingCopy){.data = data, .dtype = param->dtype, .precision = param->precision};
}

void param_scale_rows(ParamStore *store, Param *param, int64_t first, int64_t count, float factor) {
    const Matrix all = matrix_dense(param->arrays[ARRAY_MASTER], param->spec.shape[0], param->spec.shape[1], DTYPE_F32);
    const Matrix rows = matrix_rows(all, first, count);
    REQUIRE(param->rank == 2 && rows.data && first + count <= all.rows);
    store->device->kernels->combine(&(Launch){.device = store->device},
                                    &(Combine){.a = rows, .y = rows, .scale = factor});
}

void param_refresh(ParamStore *store, Param *param) {
    const CastWeights cast = {param->arrays[ARRAY_MASTER], param_working_copy(param), param->count};
    store->device->kernels->cast_weights(&(Launch){.device = store->device}, &cast);
}

static char *working_at(const Param *param, int64_t element) {
    return (char *)param->arrays[ARRAY_WORKING] + (size_t)element * dtype_size(param->dtype);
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
    device->upload(device, working_at(param, first), rounded, (size_t)count * element);
    arena_free(arena);
}

void param_write(ParamStore *store, Param *param, ParamArray array, int64_t first, int64_t count, const float *values) {
    Device *device = store->device;
    float *destination = param->arrays[array];
    REQUIRE(array != ARRAY_WORKING && (destination || array == ARRAY_MASTER));
    if (array == ARRAY_GRADIENT) param_settle_gradient(store, param);
    if (destination) device->upload(device, destination + first, values, (size_t)count * sizeof(float));
    if (array == ARRAY_MASTER && param->precision != DTYPE_F32) write_rounded(device, param, first, count, values);
}

bool param_read(ParamStore *store, const Param *param, ParamArray array, int64_t first, int64_t count, float *values,
                Error *err) {
    Device *device = store->device;
    const float *source = param->arrays[array];
    REQUIRE(array != ARRAY_WORKING && (source || array == ARRAY_MASTER));
    if (array == ARRAY_GRADIENT) params_settle_gradients(store);
    if (source) {
        device->download(device, values, source + first, (size_t)count * sizeof(float));
        return device->wait(device, err);
    }
    const size_t bytes = (size_t)count * dtype_size(param->dtype);
    Arena *arena = arena_new();
    void *stored = arena_alloc(arena, bytes);
    device->download(device, stored, working_at(param, first), bytes);
    const bool ok = device->wait(device, err);
    floats_from(values, stored, param->dtype, count);
    arena_free(arena);
    return ok;
}
