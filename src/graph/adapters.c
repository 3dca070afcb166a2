#include "graph/adapters.h"

#include <math.h>

#include "base/file.h"
#include "graph/shards.h"

static void freeze_base(ParamStore *store) {
    for (int64_t i = 0; i < store->list.count; i++) store->list.items[i]->frozen = true;
    store->adapted = true;
}

static Param *declare_factor(ParamStore *store, const Param *weight, const char *name, ParamSpec spec) {
    spec.fp32 = weight->spec.fp32;
    spec.stacked = weight->spec.stacked;
    spec.stacked_active = weight->spec.stacked_active;
    Param *factor = params_declare(store, name, &spec);
    factor->is_adapter = true;
    factor->clipped_apart = weight->clipped_apart;
    if (weight->carried) param_carry(factor);
    return factor;
}

Adapter adapter_declare(ParamStore *store, Param *weight, const char *sections, int64_t rank, float scale) {
    if (!store->adapted) freeze_base(store);
    Arena *arena = store->arena;
    const ParamSpec *whole = &weight->spec;
    const char *stem = weight->name;
    Section *covered = arena_copy(arena, whole->rows.items, (size_t)whole->rows.count * sizeof(Section));
    for (int i = 0; i < whole->rows.count && sections; i++) {
        if (!words_include(sections, covered[i].name)) covered[i].size = 0;
        if (covered[i].size > 0) stem = arena_printf(arena, "%s.%s", stem, covered[i].name);
    }
    const ParamSpec a = {.shape = {rank, whole->shape[1]},
                         .shard = whole->shard == SHARD_COLUMNS ? SHARD_COLUMNS : SHARD_NONE,
                         .init = INIT_UNIFORM,
                         .bound = 1 / sqrtf((float)whole->shape[1])};
    const ParamSpec b = {.shape = {whole->rows.count > 0 ? 0 : whole->shape[0], rank},
                         .rows = {covered, whole->rows.count},
                         .shard = whole->shard == SHARD_ROWS ? SHARD_ROWS : SHARD_NONE,
                         .init = INIT_ZEROS};
    Adapter adapter = {.scale = scale};
    adapter.a = declare_factor(store, weight, arena_printf(arena, "%s.lora_A", stem), a);
    adapter.b = declare_factor(store, weight, arena_printf(arena, "%s.lora_B", stem), b);
    LIST_PUSH(arena, weight->adapters, adapter);
    return adapter;
}

int64_t adapter_first_row(const ParamSpec *shape, const Adapter *adapter) {
    const Sections covered = adapter->b->spec.rows;
    int64_t row = 0;
    for (int i = 0; i < covered.count && covered.items[i].size == 0; i++) row += shape->rows.items[i].size;
    return row;
}

int64_t adapters_count(const ParamStore *store) {
    int64_t count = 0;
    for (int64_t i = 0; i < store->list.count; i++) {
        if (store->list.items[i]->is_adapter) count += store->list.items[i]->count;
    }
    return count;
}

/* A run of the elements of one expert's B A, which `values` are. */
typedef struct MergedRun {
    int64_t expert, first, end;
    float *values;
} MergedRun;

static bool merge_run(ParamStore *store, const Adapter *adapter, MergedRun run, Error *err) {
    const int64_t rank = adapter->a->spec.shape[0], columns = adapter->a->spec.shape[1];
    const int64_t first_row = run.first / columns, rows = ceil_div(run.end, columns) - first_row;
    const int64_t first_of_b = (run.expert * adapter->b->spec.shape[0] + first_row) * rank;
    Arena *arena = arena_new();
    const int64_t a_count = rank * columns, b_count = rows * rank;
    float *a = ARENA_ARRAY(arena, float, a_count), *b = ARENA_ARRAY(arena, float, b_count);
    const bool ok = param_read_whole(store, adapter->a, ARRAY_MASTER, run.expert * a_count, a_count, a, err) &&
                    param_read_whole(store, adapter->b, ARRAY_MASTER, first_of_b, b_count, b, err);
#pragma omp parallel for num_threads(store->device->threads) if (rows * columns > 1 << 16)
    for (int64_t row = 0; row < rows; row++) {
        const int64_t start = (first_row + row) * columns;
        const int64_t first = max_i64(run.first, start), count = min_i64(run.end, start + columns) - first;
        float *values = run.values + (first - run.first);
        for (int64_t r = 0; r < rank; r++) {
            const float factor = adapter->scale * b[row * rank + r], *a_row = a + r * columns + (first - start);
#pragma omp simd
            for (int64_t j = 0; j < count; j++) values[j] += factor * a_row[j];
        }
    }
    arena_free(arena);
    return ok;
}

bool adapters_merge(ParamStore *store, const Param *weight, int64_t first, int64_t count, float *values, Error *err) {
    for (int64_t i = 0; i < weight->adapters.count; i++) {
        const Adapter *adapter = &weight->adapters.items[i];
        const int64_t columns = weight->spec.shape[1], each = weight->spec.shape[0] * columns;
        for (int64_t expert = first / each; expert * each < first + count; expert++) {
            const int64_t start = expert * each + adapter_first_row(&weight->spec, adapter) * columns;
            const int64_t from = max_i64(first, start);
            const int64_t end = min_i64(first + count, start + adapter->b->spec.shape[0] * columns);
            if (from >= end) continue;
            const MergedRun run = {expert, from - start, end - start, values + (from - first)};
            if (!merge_run(store, adapter, run, err)) return false;
        }
    }
    return true;
}
