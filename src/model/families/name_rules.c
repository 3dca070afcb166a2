/* Applying a family's NameRules. */
#include "model/families/family.h"

typedef struct Mapping {
    Arena *arena;
    const ParamStore *store;
    WeightMap map;
} Mapping;

typedef struct Prefixes {
    const char *stored, *param;
} Prefixes;

/* prefix + name, with `leaf` in place of a final "*". */
static const char *full_name(Arena *arena, const char *prefix, const char *name, const char *leaf) {
    const bool starred = text_ends_with(name, "*");
    return arena_printf(arena, "%s%.*s%s", prefix, (int)strlen(name) - starred, name, starred ? leaf : "");
}

static void add_tensor(Mapping *mapping, const NameRule *rule, MappedTensor tensor) {
    tensor.is_copy = rule->copy;
    if (tensor.pieces.count > 0) LIST_PUSH(mapping->arena, mapping->map, tensor);
}

static void map_leaf(Mapping *mapping, const NameRule *rule, Prefixes prefixes, const char *leaf) {
    Arena *arena = mapping->arena;
    Param *param = params_find(mapping->store, full_name(arena, prefixes.param, rule->param, leaf));
    if (!param) return;
    const char *name = full_name(arena, rule->outside ? "" : prefixes.stored, rule->stored, leaf);
    for (int64_t i = 0; rule->copy && i < mapping->map.count; i++) {
        if (strcmp(mapping->map.items[i].stored.name, name) == 0) return; /* it is a parameter of its own there */
    }
    const char *mark = strchr(name, '#');
    if (!mark) add_tensor(mapping, rule, map_rows(arena, name, param, rule->sections, rule->interleave));
    for (int expert = 0; mark && expert < param->spec.stacked; expert++) {
        const char *numbered = arena_printf(arena, "%.*s%d%s", (int)(mark - name), name, expert, mark + 1);
        add_tensor(mapping, rule, map_expert(arena, numbered, param, expert, rule->sections, rule->interleave));
    }
}

static void map_rules(Mapping *mapping, const NameRule *rules, Prefixes prefixes) {
    for (const NameRule *rule = rules; rule->stored || rule->include; rule++) {
        if (rule->include) {
            map_rules(mapping, rule->include, prefixes);
            continue;
        }
        map_leaf(mapping, rule, prefixes, "weight");
        if (text_ends_with(rule->stored, "*")) map_leaf(mapping, rule, prefixes, "bias");
    }
}

WeightMap family_map(Arena *arena, const Family *family, const char *prefix, const ModelConfig *model,
                     const ParamStore *store) {
    Mapping mapping = {.arena = arena, .store = store};
    map_rules(&mapping, family->names, (Prefixes){prefix, ""});
    for (int i = 0; i < model->layer_count; i++) {
        const LayerNames *names = family->layers;
        while (names->symbol && names->symbol != model->pattern[i]) names++;
        REQUIRE(names->symbol);
        const Prefixes prefixes = {arena_printf(arena, "%slayers.%d.", prefix, i / family->symbols_per_block),
                                   arena_printf(arena, "decoder.layers.%d.", i)};
        map_rules(&mapping, names->rules, prefixes);
    }

    int64_t covered = 0;
    for (int64_t i = 0; i < mapping.map.count; i++) {
        if (!mapping.map.items[i].is_copy) covered += stored_count(&mapping.map.items[i].stored);
    }
    for (int64_t i = 0; i < store->list.count; i++) covered -= store->list.items[i]->count;
    REQUIRE(covered == 0);
    return mapping.map;
}
