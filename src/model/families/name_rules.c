/* Applying a family's NameRules. */
#include "model/families/family.h"

typedef struct Mapping {
    Arena *arena;
    const FamilyFiles *files;
    const char *prefix; /* of the decoder's tensors */
    const ParamStore *store;
    WeightMap map;
} Mapping;

typedef struct Prefixes {
    const char *stored, *param;
} Prefixes;

static const char *decoder_prefix(const FamilyFiles *files) {
    const char *other = files->family->other_prefix;
    bool found = other && files->tensors.count == 0 && json_get(files->config, "text_config");
    for (int64_t i = 0; other && !found && i < files->tensors.count; i++) {
        found = text_starts_with(files->tensors.items[i].name, other);
    }
    return found ? other : files->family->prefix;
}

/* `name` with `number` in place of its "#", if it has one. */
static const char *numbered(Arena *arena, const char *name, int number) {
    const char *mark = strchr(name, '#');
    return mark ? arena_printf(arena, "%.*s%d%s", (int)(mark - name), name, number, mark + 1) : name;
}

/* prefix + name, with `leaf` in place of a final "*". */
static const char *full_name(Arena *arena, const char *prefix, const char *name, const char *leaf) {
    const bool starred = text_ends_with(name, "*");
    return arena_printf(arena, "%s%.*s%s", prefix, (int)strlen(name) - starred, name, starred ? leaf : "");
}

static bool files_have(const Mapping *mapping, const char *name) {
    return tensor_set_find(&mapping->files->tensors, numbered(mapping->arena, name, 0)) != NULL;
}

static const char *stored_name(const Mapping *mapping, const NameRule *rule, const char *prefix, const char *leaf) {
    const StringList spellings = words_of(mapping->arena, rule->stored);
    const char *name = NULL;
    for (int64_t i = 0; i < spellings.count; i++) {
        const char *candidate = full_name(mapping->arena, rule->outside ? "" : prefix, spellings.items[i], leaf);
        if (files_have(mapping, candidate)) return candidate;
        if (i == 0) name = candidate;
    }
    return name;
}

static bool files_have_first(const Mapping *mapping, const NameRule *rules, const char *prefix) {
    while (rules->include) rules = rules->include;
    return files_have(mapping, stored_name(mapping, rules, prefix, "weight"));
}

/* For a tensor that is a whole matrix. */
static void swap_halves(Arena *arena, MappedTensor *tensor) {
    Param *param = tensor->pieces.items[0].param;
    const int64_t half = param->spec.shape[1] / 2;
    tensor->pieces.count = 0;
    for (int64_t row = 0; row < param->count; row += 2 * half) {
        LIST_PUSH(arena, tensor->pieces, (Piece){param, row + half, half});
        LIST_PUSH(arena, tensor->pieces, (Piece){param, row, half});
    }
}

static void add_unit_axes(StoredTensor *stored, int before, int after) {
    memmove(stored->shape + before, stored->shape, (size_t)stored->rank * sizeof *stored->shape);
    for (int axis = 0; axis < before; axis++) stored->shape[axis] = 1;
    stored->rank += before;
    for (int axis = 0; axis < after; axis++) stored->shape[stored->rank++] = 1;
}

static void add_tensor(Mapping *mapping, const NameRule *rule, MappedTensor tensor) {
    if (tensor.pieces.count == 0) return;
    tensor.is_copy = rule->copy != 0;
    tensor.swapped_halves = rule->swapped_halves;
    if (rule->swapped_halves) swap_halves(mapping->arena, &tensor);
    add_unit_axes(&tensor.stored, rule->axes_before, rule->axes_after);
    LIST_PUSH(mapping->arena, mapping->map, tensor);
}

/* A copy gives way to the rule before it, where that has made a tensor of the same name. */
static bool has_copy(const Mapping *mapping, const NameRule *rule, const char *name) {
    const WeightMap *map = &mapping->map;
    if (map->count > 0 && strcmp(map->items[map->count - 1].stored.name, name) == 0) return false;
    return mapping->files->tensors.count > 0 ? files_have(mapping, name) : rule->copy == COPY_USUAL;
}

static void map_leaf(Mapping *mapping, const NameRule *rule, Prefixes prefixes, const char *leaf) {
    Arena *arena = mapping->arena;
    Param *param = params_find(mapping->store, full_name(arena, rule->copy ? "" : prefixes.param, rule->param, leaf));
    if (!param) return;
    const char *name = stored_name(mapping, rule, prefixes.stored, leaf);
    if (rule->copy && !has_copy(mapping, rule, name)) return;
    if (!strchr(name, '#')) {
        add_tensor(mapping, rule, map_rows(arena, name, param, rule->sections, rule->interleave));
        return;
    }
    for (int expert = 0; expert < param->spec.stacked; expert++) {
        const char *own = numbered(arena, name, expert);
        add_tensor(mapping, rule, map_expert(arena, own, param, expert, rule->sections, rule->interleave));
    }
}

static void map_rules(Mapping *mapping, const NameRule *rules, Prefixes prefixes);

static void map_included(Mapping *mapping, const NameRule *rule, Prefixes prefixes) {
    if (rule->under) prefixes.stored = arena_printf(mapping->arena, "%s%s", prefixes.stored, rule->under);
    const bool other = rule->alternative && files_have_first(mapping, rule->alternative, prefixes.stored);
    map_rules(mapping, other ? rule->alternative : rule->include, prefixes);
}

static void map_rules(Mapping *mapping, const NameRule *rules, Prefixes prefixes) {
    for (const NameRule *rule = rules; rule->stored || rule->include; rule++) {
        if (rule->include) {
            map_included(mapping, rule, prefixes);
            continue;
        }
        map_leaf(mapping, rule, prefixes, "weight");
        if (text_ends_with(rule->stored, "*")) map_leaf(mapping, rule, prefixes, "bias");
    }
}

/* `preferred` may be NULL. */
static void map_layer(Mapping *mapping, const Layer *layer, const LayerNames *preferred, const char *stored_prefix) {
    const LayerNames *names = preferred;
    while (names && names->symbol && names->symbol != layer->kind->symbol) names++;
    if (!names || !names->symbol) names = mapping->files->family->layers;
    while (names->symbol && names->symbol != layer->kind->symbol) names++;
    REQUIRE(names->symbol);
    map_rules(mapping, names->rules, (Prefixes){stored_prefix, arena_printf(mapping->arena, "%s.", layer->place.name)});
}

/* One of the layout's prefixes, at the block of the layer that has this number among those of all depths. */
static const char *mtp_prefix(const Mapping *mapping, const char *prefix, int decoder_layers, int layer) {
    const Family *family = mapping->files->family;
    const int block = (layer + (family->mtp->after_decoder ? decoder_layers : 0)) / family->symbols_per_block;
    return arena_printf(mapping->arena, "%s%s", family->mtp->outside ? "" : mapping->prefix,
                        numbered(mapping->arena, prefix, block));
}

static void map_depth(Mapping *mapping, const ModelConfig *model, int depth) {
    const MtpLayout *mtp = mapping->files->family->mtp;
    const int decoder = model->layer_count, length = model->mtp.block_length, first = depth * length;
    const char *own = arena_printf(mapping->arena, MTP_PREFIX "%d.", depth);
    const NameRule final_norm[] = {{mtp->final_norm, "final_layernorm.weight"}, {0}};
    map_rules(mapping, mtp->names, (Prefixes){mtp_prefix(mapping, mtp->prefix, decoder, first), own});
    for (int i = first; i < first + length; i++) {
        const char *prefix = mtp_prefix(mapping, mtp->block_prefix ? mtp->block_prefix : mtp->prefix, decoder, i);
        map_layer(mapping, &model->layers[decoder + i], mtp->layers, prefix);
    }
    map_rules(mapping, final_norm, (Prefixes){mtp_prefix(mapping, mtp->prefix, decoder, first + length - 1), own});
}

WeightMap family_map(Arena *arena, const FamilyFiles *files, const ModelConfig *model, const ParamStore *store) {
    Mapping mapping = {arena, files, decoder_prefix(files), store};
    map_rules(&mapping, files->family->names, (Prefixes){mapping.prefix, ""});
    for (int i = 0; i < model->layer_count; i++) {
        const int block = i / files->family->symbols_per_block;
        map_layer(&mapping, &model->layers[i], NULL, arena_printf(arena, "%slayers.%d.", mapping.prefix, block));
    }
    for (int depth = 0; depth < model->mtp.stored_blocks; depth++) map_depth(&mapping, model, depth);

    int64_t uncovered = 0;
    for (int64_t i = 0; i < store->list.count; i++) {
        if (!store->list.items[i]->is_adapter) uncovered += store->list.items[i]->count;
    }
    for (int64_t i = 0; i < mapping.map.count; i++) {
        if (!mapping.map.items[i].is_copy) uncovered -= stored_count(&mapping.map.items[i].stored);
    }
    REQUIRE(uncovered == 0);
    return mapping.map;
}

int family_count_depths(Arena *arena, const FamilyFiles *files, int decoder_layers, int depth_layers) {
    const Mapping mapping = {arena, files, decoder_prefix(files)};
    const MtpLayout *mtp = files->family->mtp;
    const int limit = mtp_most_depths(mtp);
    for (int depth = 0; depth < limit; depth++) {
        const char *prefix = mtp_prefix(&mapping, mtp->prefix, decoder_layers, depth * depth_layers);
        if (!files_have_first(&mapping, mtp->names, prefix)) return depth;
    }
    return limit;
}

StringList family_layer_stems(Arena *arena, const FamilyFiles *files) {
    const char *prefix = decoder_prefix(files);
    const MtpLayout *mtp = files->family->mtp;
    StringList stems = {0};
    LIST_PUSH(arena, stems, arena_printf(arena, "%slayers.", prefix));
    if (mtp) {
        const int length = (int)strcspn(mtp->prefix, "#");
        LIST_PUSH(arena, stems, arena_printf(arena, "%s%.*s", mtp->outside ? "" : prefix, length, mtp->prefix));
    }
    return stems;
}
