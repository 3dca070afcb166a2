#include "model/lora/modules.h"

#include <fnmatch.h>

#include "model/export.h"

/* Megatron's projections that transformers' models cut up or name otherwise. */
static const struct {
    const char *megatron, *sections, *peft;
    const char *part; /* Megatron Bridge's name for these sections */
} usual_names[] = {
    {"linear_qkv", "query gate", "q_proj", "linear_q"},
    {"linear_qkv", "key", "k_proj", "linear_k"},
    {"linear_qkv", "value", "v_proj", "linear_v"},
    {"linear_fc1", "gate", "gate_proj", "linear_fc1_gate"},
    {"linear_fc1", "up", "up_proj", "linear_fc1_up"},
    {"linear_fc2", NULL, "down_proj"},
    {"linear_proj", NULL, "o_proj"},
    {"linear_q_proj", NULL, "q_proj"},
    {"linear_q_down_proj", NULL, "q_a_proj"},
    {"linear_q_up_proj", NULL, "q_b_proj"},
    {"linear_kv_down_proj", NULL, "kv_a_proj_with_mqa"},
    {"linear_kv_up_proj", NULL, "kv_b_proj"},
    {"router", NULL, "gate"},
};

bool name_ends_with(const char *name, const char *pattern) {
    if (!text_ends_with(name, pattern)) return false;
    const size_t before = strlen(name) - strlen(pattern);
    return before == 0 || name[before - 1] == '.';
}

static const char *last_word(const char *name) {
    const char *dot = strrchr(name, '.');
    return dot ? dot + 1 : name;
}

/* `name` with `word` in place of its last. */
static const char *sibling(Arena *arena, const char *name, const char *word) {
    return arena_printf(arena, "%.*s%s", (int)(last_word(name) - name), name, word);
}

static const char *parent(Arena *arena, const char *name) {
    return arena_strndup(arena, name, (size_t)max_i64(0, last_word(name) - name - 1));
}

static const char *without_weight(Arena *arena, const char *name) {
    return name_ends_with(name, "weight") ? parent(arena, name) : name;
}

const char *module_path(Arena *arena, const Family *family, const char *name, const char **prefix) {
    const char *prefixes[] = {family ? family->other_prefix : NULL, family ? family->prefix : NULL, "model."};
    *prefix = "";
    for (size_t i = 0; i < COUNT(prefixes) && !**prefix; i++) {
        if (prefixes[i] && text_starts_with(name, prefixes[i])) *prefix = prefixes[i];
    }
    name += strlen(*prefix);
    for (const Renaming *rule = family ? family->in_memory : NULL; rule && rule->stored; rule++) {
        name = name_replaced(arena, name, rule->stored, rule->module);
    }
    return name;
}

/* For a model of no family. */
static WeightMap map_usual_names(Arena *arena, const ParamStore *store) {
    WeightMap map = {0};
    for (int64_t p = 0; p < store->list.count; p++) {
        Param *param = store->list.items[p];
        if (!param->adaptable) continue;
        const char *module = without_weight(arena, param->name);
        const int64_t before = map.count;
        for (size_t i = 0; i < COUNT(usual_names); i++) {
            if (!name_ends_with(module, usual_names[i].megatron)) continue;
            const char *name = arena_printf(arena, "%s.weight", sibling(arena, module, usual_names[i].peft));
            const MappedTensor tensor = map_expert(arena, name, param, 0, usual_names[i].sections, NULL);
            if (tensor.pieces.count > 0) LIST_PUSH(arena, map, tensor);
        }
        if (map.count == before) LIST_PUSH(arena, map, map_rows(arena, param->name, param, NULL, NULL));
    }
    return map;
}

bool module_is_gated_stack(const LinearModule *module) {
    const ParamSpec *spec = &module->weight->spec;
    return spec->stacked > 0 && spec->rows.count > 0 && spec->rows.items[0].size > 0;
}

/* However the files hold them, transformers stacks a layer's experts, with each gate above its up. */
static void name_as_stack(Arena *arena, LinearModule *module) {
    static const char experts[] = ".experts.";
    const char *found = strstr(module->name, experts);
    module->name = arena_strndup(arena, module->name, (size_t)(found - module->name) + strlen(experts) - 1);
    module->parameter = module->weight->spec.rows.count > 0 ? "up_proj" : "down_proj";
    if (module_is_gated_stack(module)) module->parameter = "gate_up_proj";
    module->sections = module->interleave = NULL;
}

static LinearModule module_of(Arena *arena, const Family *family, const MappedTensor *tensor) {
    Param *weight = tensor->pieces.items[0].param;
    LinearModule module = {.stored = tensor->stored.name,
                           .weight = weight,
                           .sections = tensor->sections,
                           .interleave = tensor->interleave,
                           .swapped_halves = tensor->swapped_halves};
    const char *path = module.name = module_path(arena, family, module.stored, &module.prefix);
    if (family && !*family->prefix && !*module.prefix && !name_is_in_mtp(weight->name)) module.prefix = "model.";
    const bool steers = name_ends_with(weight->name, "router.weight") || strstr(weight->name, "mapping_proj");
    if (weight->spec.stacked > 0) {
        name_as_stack(arena, &module);
    } else {
        module.name = parent(arena, path);
        const bool is_linear = name_ends_with(path, "weight") && !steers && !strstr(weight->name, "o_group_proj");
        if (!is_linear) module.parameter = last_word(path);
    }
    module.refused_by_peft = family && words_include(family->refused_by_peft, last_word(module.name));
    module.usual = !steers && !module.refused_by_peft;
    return module;
}

static bool has_weight(const ModuleList *modules, const Param *weight) {
    for (int64_t i = modules->list.count - 1; i >= 0; i--) {
        if (modules->list.items[i].weight == weight) return true;
    }
    return false;
}

ModuleList linear_modules(Arena *arena, const Model *model) {
    const Origin *origin = model_export_origin(arena, model);
    const WeightMap map =
        origin ? origin_map(arena, origin, model->config, model->params) : map_usual_names(arena, model->params);
    ModuleList modules = {origin ? origin->files.family : NULL};
    for (int64_t i = 0; i < map.count; i++) {
        const Param *weight = map.items[i].pieces.items[0].param;
        if (!weight->adaptable || weight->spec.role == ROLE_VOCABULARY) continue;
        if (weight->spec.stacked > 0 && has_weight(&modules, weight)) continue;
        LIST_PUSH(arena, modules.list, module_of(arena, modules.family, &map.items[i]));
    }
    const char *head = model->config->tied_head ? WORD_EMBEDDING : OUTPUT_LAYER;
    LIST_PUSH(arena, modules.list,
              (LinearModule){"", HEAD_MODULE, .stored = "output_layer", params_find(model->params, head)});
    return modules;
}

const char *module_full_name(Arena *arena, const LinearModule *module) {
    return module->parameter ? arena_printf(arena, "%s.%s", module->name, module->parameter) : module->name;
}

static bool is_named(const char *name, const char *pattern) {
    return strchr(pattern, '*') ? fnmatch(pattern, name, 0) == 0 : name_ends_with(name, pattern);
}

unsigned module_parts_named(Arena *arena, const LinearModule *module, const char *pattern) {
    const char *full = arena_printf(arena, "%s%s", module->prefix, module_full_name(arena, module));
    const bool is_head = module->weight->spec.role == ROLE_VOCABULARY;
    const char *megatron = is_head ? module->stored : without_weight(arena, module->weight->name);
    const char *names[] = {full, arena_printf(arena, "%s%s", module->prefix, module->name), megatron,
                           without_weight(arena, module->stored)};
    const bool halved = module_is_gated_stack(module);
    for (size_t i = 0; i < COUNT(names) - (module->weight->spec.stacked > 0); i++) {
        if (is_named(names[i], pattern)) return PART_WHOLE;
    }
    unsigned parts = 0;
    for (size_t i = 0; i < COUNT(usual_names); i++) {
        if (!usual_names[i].part || !name_ends_with(megatron, usual_names[i].megatron)) continue;
        const char *sections = usual_names[i].sections, *own = module->sections ? module->sections : "up";
        const bool by_part = is_named(sibling(arena, megatron, usual_names[i].part), pattern);
        if (!halved && by_part && strcmp(sections, own) == 0) return PART_WHOLE;
        if (halved && (by_part || is_named(sibling(arena, full, usual_names[i].peft), pattern)))
            parts |= strcmp(sections, "gate") == 0 ? PART_GATE : PART_UP;
    }
    return parts;
}
