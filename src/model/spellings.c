#include "model/spellings.h"

#include "model/pattern.h"

/* The inner module of an MTP depth is mtp_model_layer or transformer_layer. In a GPT model it has no "layers.J": it is
 * one attention, which is layer 0, and one MLP, which is layer 1. */
static const char *own_mtp_spelling(Arena *arena, const char *name) {
    static const char *const modules[] = {".mtp_model_layer.", ".transformer_layer."};
    for (size_t i = 0; i < COUNT(modules) && text_starts_with(name, MTP_PREFIX); i++) {
        const char *module = strstr(name, modules[i]);
        if (!module) continue;
        const char *rest = module + strlen(modules[i]), *layer = "layers.0.";
        if (text_starts_with(rest, "layers.")) layer = "";
        if (text_starts_with(rest, "mlp.") || text_starts_with(rest, "pre_mlp_layernorm.")) layer = "layers.1.";
        return arena_printf(arena, "%.*s.transformer_layer.%s%s", (int)(module - name), name, layer, rest);
    }
    return name;
}

static const char *own_spelling(Arena *arena, const char *name) {
    while (text_starts_with(name, "module.")) name += strlen("module.");
    return own_mtp_spelling(arena, name);
}

TensorSet own_spellings(Arena *arena, const TensorSet *set) {
    TensorSet respelt = {0};
    for (int64_t i = 0; i < set->count; i++) {
        LIST_PUSH(arena, respelt, set->items[i]);
        respelt.items[i].name = own_spelling(arena, set->items[i].name);
    }
    tensor_set_sort(&respelt);
    return respelt;
}

void map_respell(Arena *arena, WeightMap *map, const TensorSet *set) {
    for (int64_t i = 0; i < set->count; i++) {
        const char *stored = set->items[i].name, *own = own_spelling(arena, stored);
        for (int64_t m = 0; m < map->count && strcmp(own, stored) != 0; m++) {
            if (strcmp(map->items[m].stored.name, own) == 0) map->items[m].stored.name = stored;
        }
    }
}
