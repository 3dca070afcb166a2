#include "model/weight_map.h"

#include "base/words.h"

static void add_rows(Arena *arena, MappedTensor *tensor, Param *param, int64_t first_row, int64_t rows) {
    const int64_t row_elements = param->count / max_i64(1, param->spec.stacked) / param->spec.shape[0];
    tensor->stored.shape[0] += rows;
    if (rows > 0) LIST_PUSH(arena, tensor->pieces, (Piece){param, first_row * row_elements, rows * row_elements});
}

MappedTensor map_expert(Arena *arena, const char *name, Param *param, int expert, const char *sections,
                        const char *interleave) {
    const DType dtype = param->spec.index_limit > 0 ? DTYPE_I32 : DTYPE_F32;
    const int64_t first_row = expert * param->spec.shape[0];
    MappedTensor tensor = {.stored = {.name = name, .type = stored_type(dtype), .rank = param->rank}};
    tensor.sections = sections;
    tensor.interleave = interleave;
    for (int axis = 1; axis < param->rank; axis++) tensor.stored.shape[axis] = param->spec.shape[axis];
    const Sections all = param->spec.rows;
    if (all.count == 0) add_rows(arena, &tensor, param, first_row, param->spec.shape[0]);

    int64_t turns = 1;
    for (int i = 0; i < all.count && interleave; i++) {
        if (strcmp(all.items[i].name, interleave) == 0) turns = all.items[i].heads;
    }
    for (int64_t turn = 0; turn < turns; turn++) {
        int64_t start = first_row;
        for (int i = 0; i < all.count; i++) {
            const int64_t rows = all.items[i].size / turns;
            if (!sections || words_include(sections, all.items[i].name)) {
                add_rows(arena, &tensor, param, start + turn * rows, rows);
            }
            start += all.items[i].size;
        }
    }
    return tensor;
}

MappedTensor map_rows(Arena *arena, const char *name, Param *param, const char *sections, const char *interleave) {
    MappedTensor tensor = map_expert(arena, name, param, 0, sections, interleave);
    if (param->spec.stacked == 0) return tensor;
    for (int expert = 1; expert < param->spec.stacked; expert++) {
        const MappedTensor next = map_expert(arena, name, param, expert, sections, interleave);
        for (int64_t p = 0; p < next.pieces.count; p++) LIST_PUSH(arena, tensor.pieces, next.pieces.items[p]);
    }
    StoredTensor *stored = &tensor.stored;
    memmove(stored->shape + 1, stored->shape, (size_t)stored->rank++ * sizeof *stored->shape);
    stored->shape[0] = param->spec.stacked;
    return tensor;
}

static WeightMap map_own_names(Arena *arena, const ParamStore *store, bool adapters) {
    WeightMap map = {0};
    for (int64_t i = 0; i < store->list.count; i++) {
        Param *param = store->list.items[i];
        if (param->is_adapter != adapters) continue;
        if (param->spec.stacked == 0) {
            LIST_PUSH(arena, map, map_rows(arena, param->name, param, NULL, param->spec.interleave));
        }
        for (int expert = 0; expert < param->spec.stacked; expert++) {
            const char *name = arena_printf(arena, "%s%d", param->name, expert);
            LIST_PUSH(arena, map, map_expert(arena, name, param, expert, NULL, NULL));
        }
    }
    return map;
}

WeightMap map_megatron(Arena *arena, const ParamStore *store) {
    return map_own_names(arena, store, false);
}

WeightMap map_trained(Arena *arena, const ParamStore *store) {
    return map_own_names(arena, store, store->adapted);
}

TensorSet map_tensors(Arena *arena, const WeightMap *map) {
    TensorSet set = {0};
    for (int64_t i = 0; i < map->count; i++) LIST_PUSH(arena, set, map->items[i].stored);
    tensor_set_sort(&set);
    return set;
}
