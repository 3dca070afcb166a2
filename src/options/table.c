#include "options/table.h"

#include <ctype.h>
#include <string.h>

#include "options/presets.h"

enum { LONGEST_NAME = 96 };

static const char *const names_by_bit[] = {"train", "score",   "generate", "prepare", "peek",
                                           "plan",  "convert", "rl",       "check",   "report"};

const char *command_name(Command command) {
    const size_t bit = (size_t)__builtin_ctz(command);
    REQUIRE(bit < COUNT(names_by_bit));
    return names_by_bit[bit];
}

const char *command_names(Arena *arena, unsigned commands) {
    StringList names = {0};
    for (size_t bit = 0; bit < COUNT(names_by_bit); bit++) {
        if (commands & (1U << bit)) LIST_PUSH(arena, names, names_by_bit[bit]);
    }
    return words_joined(arena, names, ", ");
}

static Option inherit(Option option, const OptionTopic *topic) {
    option.heading = topic->heading;
    if (!option.commands) option.commands = topic->commands;
    if (!option.traits) option.traits = topic->traits;
    if (option.commands & COMMAND_TRAIN) option.commands |= COMMANDS_TRAINING;
    if (option.type == OPTION_SWITCH && !option.initial) option.initial = "false";
    return option;
}

static void add_words(Arena *arena, OptionTable *table, const char *words, Option option) {
    const StringList names = words_of(arena, words);
    for (int64_t i = 0; i < names.count; i++) {
        char *equals = strchr(names.items[i], '=');
        if (equals) *equals = '\0';
        option.name = names.items[i];
        option.harmless = equals ? equals + 1 : NULL;
        LIST_PUSH(arena, *table, option);
    }
}

static void add_groups(Arena *arena, OptionTable *table, const FlagGroup *groups, OptionTrait fate) {
    for (const FlagGroup *group = groups; group->reason; group++) {
        Option option = {
            .help = group->reason, .commands = COMMANDS_ALL, .traits = group->traits | fate, .group = group};
        const char *const words[] = {group->switches, group->values, group->lists};
        const OptionType types[] = {OPTION_SWITCH, OPTION_TEXT, OPTION_LIST};
        for (size_t i = 0; i < COUNT(types); i++) {
            option.type = types[i];
            add_words(arena, table, words[i], option);
        }
    }
}

OptionTable option_table(Arena *arena) {
    const OptionTopic *const parts[] = {general_topics,   data_topics,     training_topics, lora_topics,
                                        inference_topics, rl_topics,       report_topics,   parallel_topics,
                                        model_topics,     megatron_topics, ignored_topics};
    OptionTable table = {0};
    for (size_t part = 0; part < COUNT(parts); part++) {
        for (const OptionTopic *topic = parts[part]; topic->heading; topic++) {
            for (size_t i = 0; i < topic->count; i++) LIST_PUSH(arena, table, inherit(topic->options[i], topic));
        }
    }
    add_groups(arena, &table, refused_groups, TRAIT_REFUSED);
    add_groups(arena, &table, ignored_groups, TRAIT_IGNORED);
    return table;
}

/* Levenshtein's distance. `b` is shorter than LONGEST_NAME. */
static int64_t edit_distance(const char *a, const char *b) {
    const int64_t columns = (int64_t)strlen(b);
    int64_t row[LONGEST_NAME] = {0};
    for (int64_t j = 0; j <= columns; j++) row[j] = j;
    for (; *a; a++) {
        int64_t diagonal = row[0]++;
        for (int64_t j = 1; j <= columns; j++) {
            const int64_t replaced = diagonal + (*a != tolower((unsigned char)b[j - 1]));
            diagonal = row[j];
            row[j] = min_i64(replaced, min_i64(row[j], row[j - 1]) + 1);
        }
    }
    return row[columns];
}

/* The closest name or alias that is a few slips away, or of which `name` is a part if braid honours it; or NULL. */
static const char *nearest_name(Arena *arena, const OptionTable *table, const char *name) {
    const int64_t length = (int64_t)strlen(name), slips = length < 4 ? 1 : max_i64(2, length / 4);
    const char *nearest = NULL;
    int64_t least = INT64_MAX;
    for (int64_t i = 0; i < table->count; i++) {
        const Option *option = &table->items[i];
        const bool honoured = !(option->traits & (TRAIT_IGNORED | TRAIT_REFUSED));
        const StringList spellings =
            words_of(arena, arena_printf(arena, "%s %s", option->name, option->aliases ? option->aliases : ""));
        for (int64_t s = 0; s < spellings.count && !option_is_family(option); s++) {
            const int64_t distance = edit_distance(spellings.items[s], name);
            const bool plausible = distance <= slips || (honoured && length >= 4 && strstr(spellings.items[s], name));
            if (!plausible || distance >= least) continue;
            nearest = spellings.items[s];
            least = distance;
        }
    }
    return nearest;
}

bool option_is_family(const Option *option) {
    return text_ends_with(option->name, "*");
}

StringList option_choices(Arena *arena, const Option *option) {
    StringList choices = words_of(arena, option->choices);
    if (strcmp(option->name, "preset") != 0) return choices;
    for (const Preset *preset = presets; preset->name; preset++) LIST_PUSH(arena, choices, preset->name);
    return choices;
}

const Option *option_find(const OptionTable *table, const char *spelling, Error *err) {
    char name[LONGEST_NAME];
    snprintf(name, sizeof name, "%s", spelling);
    for (char *c = strchr(name, '_'); c; c = strchr(c, '_')) *c = '-';
    for (int64_t i = 0; i < table->count; i++) {
        const Option *option = &table->items[i];
        if (strcmp(option->name, name) == 0 || words_include(option->aliases, name)) return option;
        if (option_is_family(option) && strncmp(option->name, name, strlen(option->name) - 1) == 0) return option;
    }
    Arena *arena = arena_new();
    const char *nearest = nearest_name(arena, table, name);
    if (nearest) {
        error_set(err, ERROR_USER, "there is no option --%s.\nDid you mean --%s?", name, nearest);
    } else {
        error_set(err, ERROR_USER, "there is no option --%s.\nPass --help for the options of a command.", name);
    }
    arena_free(arena);
    return NULL;
}
