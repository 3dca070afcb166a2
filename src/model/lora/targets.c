/* From --target-modules to adapters. */
#include "base/log.h"
#include "model/lora/adapters.h"

static const char all_linear[] = "all-linear";

/* A flag's items, which commas may part too. */
static StringList patterns_of(Arena *arena, const Options *options, const char *flag) {
    char *text = arena_strdup(arena, words_joined(arena, options_list(options, flag), " "));
    for (char *comma = strchr(text, ','); comma; comma = strchr(comma, ',')) *comma = ' ';
    return words_of(arena, text);
}

static bool unknown_name(Arena *arena, const ModuleList *modules, const char *flag, const char *pattern, Error *err) {
    StringList names = {0};
    for (int64_t i = 0; i < modules->list.count; i++) {
        const LinearModule *module = &modules->list.items[i];
        const char *full = module->weight->spec.stacked > 0 ? module->parameter : module->name;
        const char *name = strrchr(full, '.') ? strrchr(full, '.') + 1 : full;
        if (!module->weight->carried && !string_list_has(names, name)) LIST_PUSH(arena, names, name);
    }
    return user_error(err, "--%s: %s names no linear map of this model.\nIt has %s.", flag, pattern,
                      words_joined(arena, names, ", "));
}

/* Sets in parts[i] what the patterns name of module i. */
static bool mark_named(Arena *arena, const ModuleList *modules, const char *flag, StringList patterns, unsigned *parts,
                       Error *err) {
    for (int64_t p = 0; p < patterns.count; p++) {
        const bool all = strcmp(patterns.items[p], all_linear) == 0;
        bool found = false;
        for (int64_t i = 0; i < modules->list.count; i++) {
            const LinearModule *module = &modules->list.items[i];
            if (module->weight->carried) continue;
            const unsigned named =
                all ? module->usual * PART_WHOLE : module_parts_named(arena, module, patterns.items[p]);
            parts[i] |= named;
            found |= named != 0;
        }
        if (!found) return unknown_name(arena, modules, flag, patterns.items[p], err);
    }
    return true;
}

static void tell_of_refused(const ModuleList *modules, const unsigned *parts, bool all) {
    for (int64_t i = 0; i < modules->list.count; i++) {
        if (!modules->list.items[i].refused_by_peft) continue;
        const char *name = modules->family->refused_by_peft, *type = modules->family->model_type;
        if (parts[i]) {
            log_warning("PEFT refuses an adapter on %s in a %s model; braid and the merged model take it.", name, type);
        } else if (all) {
            log_info("all-linear leaves out %s, which PEFT refuses in a %s model. Name it to adapt it.", name, type);
        }
        return;
    }
}

bool adapters_of_options(Arena *arena, const ModuleList *modules, const Options *options, AdaptedList *adapted,
                         Error *err) {
    StringList targets = patterns_of(arena, options, "target-modules");
    if (!options_has(options, "target-modules")) LIST_PUSH(arena, targets, all_linear);
    unsigned *parts = ARENA_ARRAY(arena, unsigned, modules->list.count);
    unsigned *excluded = ARENA_ARRAY(arena, unsigned, modules->list.count);
    if (!mark_named(arena, modules, "target-modules", targets, parts, err) ||
        !mark_named(arena, modules, "exclude-modules", patterns_of(arena, options, "exclude-modules"), excluded, err)) {
        return false;
    }
    for (int64_t i = 0; i < modules->list.count; i++) {
        parts[i] &= ~excluded[i];
        if (!parts[i]) continue;
        LinearModule *module = &modules->list.items[i];
        const char *half = parts[i] == PART_GATE ? "gate" : "up";
        AdaptedModule one = {module, .part_count = 1, .alpha = options_number(options, "lora-alpha")};
        one.parts[0].sections = parts[i] == PART_WHOLE ? module->sections : half;
        one.parts[0].rank = options_int(options, "lora-rank");
        LIST_PUSH(arena, *adapted, one);
    }
    tell_of_refused(modules, parts, string_list_has(targets, all_linear));
    return adapted->count > 0 || user_error(err, "--target-modules and --exclude-modules leave nothing to adapt.");
}
