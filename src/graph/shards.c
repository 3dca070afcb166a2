#include "graph/shards.h"

#include "graph/buckets.h"

Extent extent_part(int64_t size, int index, int count) {
    const int64_t first = size * index / count;
    return (Extent){first, size * (index + 1) / count - first};
}

Extent extent_common(Extent a, Extent b) {
    const int64_t first = max_i64(a.first, b.first), end = min_i64(a.first + a.count, b.first + b.count);
    return end > first ? (Extent){first, end - first} : (Extent){0};
}

/* The ranks that cut the parameter's rows or columns among them. */
static Group *param_cutters(Mesh *mesh, const ParamSpec *spec) {
    if (spec->shard == SHARD_NONE) return mesh_group(mesh, AXIS_NONE);
    return mesh_group(mesh, spec->stacked > 0 ? AXIS_EXPERT_TENSOR : AXIS_TENSOR);
}

void param_find_share(ParamStore *store, Param *param) {
    const ParamSpec *whole = &param->spec;
    const Group *cutters = param->cutters = param_cutters(store->mesh, whole);
    ParamSpec *share = &param->share;
    *share = *whole;
    if (whole->shard != SHARD_NONE) {
        const int axis = whole->shard == SHARD_COLUMNS;
        share->shape[axis] = extent_part(whole->shape[axis], cutters->rank, cutters->size).count;
    }
    if (whole->shard == SHARD_ROWS && cutters->size > 1) {
        Section *items = arena_copy(store->arena, whole->rows.items, (size_t)whole->rows.count * sizeof(Section));
        for (int i = 0; i < whole->rows.count; i++) {
            REQUIRE(items[i].size % cutters->size == 0);
            items[i].size /= cutters->size;
            items[i].heads /= cutters->size;
        }
        share->rows.items = items;
    }
    const Group *holders = mesh_group(store->mesh, AXIS_EXPERT);
    const Extent experts = extent_part(whole->stacked, holders->rank, holders->size);
    param->first_expert = experts.first;
    share->stacked = (int)experts.count;
    param->share_count = max_i64(1, share->stacked);
    for (int axis = 0; axis < param->rank; axis++) param->share_count *= share->shape[axis];
}

/* One expert, or a parameter without any, is a series of stretches, of each of which a rank has one part: its rows if
 * it is cut by columns, and else its sections. */
typedef struct Stretch {
    Extent whole;
    Extent own; /* of the whole too */
    int64_t share_first;
} Stretch;

/* The stretch with this element of the whole or, if `of_share`, of the share; counting from the expert's first. */
static Stretch find_stretch(const Param *param, int64_t element, bool of_share) {
    const ParamSpec *spec = &param->spec;
    const Group *cutters = param->cutters;
    const int64_t row_size = param->count / max_i64(1, spec->stacked) / spec->shape[0];
    if (spec->shard == SHARD_COLUMNS && cutters->size > 1) {
        const Extent own = extent_part(row_size, cutters->rank, cutters->size);
        const int64_t row = element / (of_share ? own.count : row_size);
        return (Stretch){{row * row_size, row_size}, {row * row_size + own.first, own.count}, row * own.count};
    }
    const bool by_section = spec->rows.count > 0 && cutters->size > 1;
    Stretch at = {0};
    for (int i = 0;; i++) {
        const int64_t rows = by_section ? spec->rows.items[i].size : spec->shape[0];
        const Extent own = extent_part(rows, cutters->rank, cutters->size);
        at.whole.count = rows * row_size;
        at.own = (Extent){at.whole.first + own.first * row_size, own.count * row_size};
        if (element < (of_share ? at.share_first + at.own.count : at.whole.first + at.whole.count)) return at;
        at.whole.first += at.whole.count;
        at.share_first += at.own.count;
    }
}

static int64_t share_elements_before(const Param *param, int64_t element) {
    const int64_t each = param->count / max_i64(1, param->spec.stacked), experts = max_i64(1, param->share.stacked);
    const int64_t expert = element / each - param->first_expert;
    if (expert < 0) return 0;
    if (expert >= experts) return param->share_count;
    const Stretch at = find_stretch(param, element % each, false);
    const int64_t inside = min_i64(max_i64(element % each - at.own.first, 0), at.own.count);
    return expert * (param->share_count / experts) + at.share_first + inside;
}

Extent share_of_extent(const Param *param, Extent whole) {
    const int64_t first = share_elements_before(param, whole.first);
    return (Extent){first, share_elements_before(param, whole.first + whole.count) - first};
}

Extent whole_run_at(const Param *param, int64_t index) {
    const int64_t each = param->count / max_i64(1, param->spec.stacked);
    const int64_t first = param->first_expert * each;
    if (param->cutters->size == 1) return (Extent){first + index, param->share_count - index};
    const int64_t own_each = param->share_count / max_i64(1, param->share.stacked);
    const Stretch at = find_stretch(param, index % own_each, true);
    const int64_t inside = index % own_each - at.share_first;
    return (Extent){first + index / own_each * each + at.own.first + inside, at.own.count - inside};
}

bool param_read_whole(ParamStore *store, const Param *param, ParamArray array, int64_t first, int64_t count,
                      float *values, Error *err) {
    if (store->mesh->layout.ranks == 1) return param_read(store, param, array, first, count, values, err);
    const Extent own = extent_common(share_of_extent(param, (Extent){first, count}), param_unique(param));
    Arena *arena = arena_new();
    float *read = ARENA_ARRAY(arena, float, own.count);
    const bool ok = own.count == 0 || param_read(store, param, array, own.first, own.count, read, err);
    memset(values, 0, (size_t)count * sizeof(float));
    for (int64_t done = 0; done < own.count;) {
        const Extent run = whole_run_at(param, own.first + done);
        const int64_t length = min_i64(run.count, own.count - done);
        memcpy(values + (run.first - first), read + done, (size_t)length * sizeof(float));
        done += length;
    }
    arena_free(arena);
    Group *all = mesh_group(store->mesh, AXES_ALL);
    host_merge(all, values, count);
    return host_agree(all, ok, err);
}
