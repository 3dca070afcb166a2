#include "model/source_types.h"

const Json *source_types(Arena *arena, const Model *model) {
    Json *types = json_owned(arena, json_object_new_object());
    const WeightMap map = model_source_map(arena, model);
    for (int64_t i = 0; i < map.count; i++) {
        const MappedTensor *tensor = &map.items[i];
        const StoredTensor *found = tensor_set_find(&model->source.weights, tensor->stored.name);
        for (int64_t p = 0; found && !tensor->is_copy && p < tensor->pieces.count; p++) {
            const char *name = tensor->pieces.items[p].param->name, *earlier = json_get_string(types, name);
            const char *type = found->scales ? stored_type(DTYPE_BF16) : found->type;
            if (earlier && strcmp(earlier, type) == 0) continue;
            /* Only fp32 holds the values of sections that came in different types. */
            json_set_text(types, name, earlier ? stored_type(DTYPE_F32) : type);
        }
    }
    return types;
}

const char *source_type(const Json *types, const MappedTensor *tensor) {
    const char *type = json_get_string(types, tensor->pieces.items[0].param->name);
    return type ? type : tensor->stored.type;
}

const char *usual_source_type(const Json *types) {
    const char *type = json_get_string(types, WORD_EMBEDDING);
    return type ? type : stored_type(DTYPE_F32);
}
