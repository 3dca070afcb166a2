#include "options/store.h"

#include <stdlib.h>
#include <string.h>

static Setting *setting_of(const Options *options, const Option *option) {
    return &options->settings[option - options->table.items];
}

static const Option *declared(const Options *options, const char *name) {
    for (int64_t i = 0; i < options->table.count; i++) {
        if (strcmp(options->table.items[i].name, name) == 0) return &options->table.items[i];
    }
    requirement_failed(arena_printf(options->arena, "--%s is not in the table of options", name), __FILE__, __LINE__);
}

static const Value *typed_value(const Options *options, const char *name, OptionType type) {
    const Option *option = declared(options, name);
    if (option->type == type) return &setting_of(options, option)->value;
    requirement_failed(arena_printf(options->arena, "--%s has another type", name), __FILE__, __LINE__);
}

/* For values that come from braid itself. */
static void require_valid(bool ok, const Error *err) {
    if (!ok) requirement_failed(err->message, __FILE__, __LINE__);
}

static Options *options_empty(Arena *arena) {
    Options *options = ARENA_NEW(arena, Options);
    options->arena = arena;
    options->table = option_table(arena);
    options->settings = ARENA_ARRAY(arena, Setting, options->table.count);
    return options;
}

Options *options_new(Arena *arena) {
    Options *options = options_empty(arena);
    for (int64_t i = 0; i < options->table.count; i++) {
        Option *option = &options->table.items[i];
        if (!option->initial) continue;
        const StringList one = {&option->initial, 1};
        const StringList words = option->type == OPTION_LIST ? words_of(arena, option->initial) : one;
        Error err;
        require_valid(options_assign(options, option, words, SOURCE_DEFAULT, &err), &err);
    }
    return options;
}

static StringList copy_words(Arena *arena, StringList words) {
    StringList copy = {0};
    for (int64_t i = 0; i < words.count; i++) LIST_PUSH(arena, copy, arena_strdup(arena, words.items[i]));
    return copy;
}

Options *options_copy(Arena *arena, const Options *options) {
    Options *copy = options_empty(arena);
    for (int64_t i = 0; i < options->table.count; i++) {
        copy->settings[i] = options->settings[i];
        copy->settings[i].value.words = copy_words(arena, options->settings[i].value.words);
    }
    return copy;
}

/* Of two switches that exclude each other, the later source's stays on. `wanted` is about to turn `option` on. */
static bool settle_rivals(Options *options, const Option *option, Setting *wanted, Error *err) {
    for (int64_t i = 0; i < options->table.count; i++) {
        const Option *other = &options->table.items[i];
        Setting *rival = &options->settings[i];
        const bool exclusive =
            words_include(option->excludes, other->name) || words_include(other->excludes, option->name);
        if (!exclusive || !rival->value.integer) continue;
        if (rival->source == wanted->source) {
            return user_error(err, "--%s and --%s exclude each other.\nKeep one.", other->name, option->name);
        }
        (rival->source < wanted->source ? rival : wanted)->value.integer = 0;
    }
    return true;
}

static bool store(Options *options, const Option *option, Setting wanted, Error *err) {
    Arena *arena = options->arena;
    Setting *current = setting_of(options, option);
    if (wanted.source < current->source) {
        const bool binding = wanted.source == SOURCE_MODEL && (option->traits & TRAIT_SHAPE);
        if (!binding || value_equal(option, &current->value, &wanted.value)) return true;
        return user_error(err, "--%s is %s, but the model's is %s, and its weights depend on that.\nLeave --%s out.",
                          option->name, words_joined(arena, current->value.words, " "),
                          words_joined(arena, wanted.value.words, " "), option->name);
    }
    const bool turned_on = option->type == OPTION_SWITCH && wanted.value.integer;
    if (turned_on && !settle_rivals(options, option, &wanted, err)) return false;
    *current = wanted;
    return true;
}

static bool asks_for_nothing(const Option *option, const Value *value) {
    if (option->type == OPTION_SWITCH) return !value->integer;
    if (!option->harmless || value->words.count != 1) return false;
    const char *word = value->words.items[0];
    char *end, *harmless_end;
    const bool same_number = strtod(word, &end) == strtod(option->harmless, &harmless_end);
    return strcmp(word, option->harmless) == 0 || (same_number && *word && !*end && !*harmless_end);
}

bool options_assign(Options *options, const Option *option, StringList words, OptionSource source, Error *err) {
    Setting wanted = {.source = source};
    if (!value_parse(options->arena, option, words, &wanted.value, err)) return false;
    if (option->traits & TRAIT_REFUSED && !asks_for_nothing(option, &wanted.value)) {
        return user_error(err, "--%s is not supported: %s.%s", option->name, option->help,
                          source == SOURCE_MODEL ? "" : "\nLeave it out, if the run is to do without it.");
    }
    return store(options, option, wanted, err);
}

bool option_check_command(Arena *arena, const Option *option, Command command, Error *err) {
    if (option->commands & command) return true;
    return user_error(err, "braid %s has no use for --%s, which belongs to %s.\nLeave it out.", command_name(command),
                      option->name, command_names(arena, option->commands));
}

bool options_set(Options *options, const char *name, const char *text, OptionSource source, Error *err) {
    const Option *option = option_find(&options->table, name, err);
    if (!option) return false;
    const Setting *current = setting_of(options, option);
    StringList words = {0};
    if (option->type == OPTION_LIST && current->source == source) words = current->value.words;
    LIST_PUSH(options->arena, words, text);
    return options_assign(options, option, words, source, err);
}

bool options_set_json(Options *options, const char *name, const Json *value, OptionSource source, Error *err) {
    const Option *option = option_find(&options->table, name, err);
    if (!option) return false;
    if (!value) return true;
    const bool is_list = option->type == OPTION_LIST && json_object_is_type(value, json_type_array);
    const size_t count = is_list ? json_object_array_length(value) : 1;
    StringList words = {0};
    for (size_t i = 0; i < count; i++) {
        Json *item = is_list ? json_object_array_get_idx(value, i) : (Json *)value;
        if (!item || json_object_is_type(item, json_type_array) || json_object_is_type(item, json_type_object)) {
            return user_error(err, "--%s cannot be %s.", option->name, json_line((Json *)value));
        }
        LIST_PUSH(options->arena, words, json_object_get_string(item));
    }
    return options_assign(options, option, words, source, err);
}

void options_derive_text(Options *options, const char *name, const char *text) {
    const Option *option = declared(options, name);
    Option unbounded = *option;
    unbounded.range = NULL; /* a range bounds what the user may ask for, not what follows from it */
    Setting derived = {.source = SOURCE_DERIVED};
    Error err;
    require_valid(value_parse(options->arena, &unbounded, (StringList){&text, 1}, &derived.value, &err), &err);
    require_valid(store(options, option, derived, &err), &err);
}

void options_derive_int(Options *options, const char *name, int64_t value) {
    options_derive_text(options, name, arena_printf(options->arena, "%lld", (long long)value));
}

void options_derive_number(Options *options, const char *name, double value) {
    options_derive_text(options, name, arena_printf(options->arena, "%.17g", value));
}

OptionSource options_source(const Options *options, const char *name) {
    return setting_of(options, declared(options, name))->source;
}

bool options_has(const Options *options, const char *name) {
    return options_source(options, name) != SOURCE_NONE;
}

bool options_given(const Options *options, const char *name) {
    return options_source(options, name) >= SOURCE_RUN_FILE;
}

bool options_switch(const Options *options, const char *name) {
    return typed_value(options, name, OPTION_SWITCH)->integer != 0;
}

int64_t options_int(const Options *options, const char *name) {
    return typed_value(options, name, OPTION_INT)->integer;
}

double options_number(const Options *options, const char *name) {
    return typed_value(options, name, OPTION_NUMBER)->number;
}

const char *options_text(const Options *options, const char *name) {
    const StringList words = typed_value(options, name, OPTION_TEXT)->words;
    return words.count > 0 ? words.items[0] : NULL;
}

StringList options_list(const Options *options, const char *name) {
    return typed_value(options, name, OPTION_LIST)->words;
}

bool options_is(const Options *options, const char *name, const char *text) {
    const char *value = options_text(options, name);
    return value && strcmp(value, text) == 0;
}

Json *options_value_json(const Options *options, const char *name) {
    const Option *option = declared(options, name);
    const Setting *setting = setting_of(options, option);
    return setting->source == SOURCE_NONE ? NULL : value_to_json(option, &setting->value);
}

Json *options_to_json(const Options *options, unsigned traits) {
    Json *object = json_object_new_object();
    for (int64_t i = 0; i < options->table.count; i++) {
        const Option *option = &options->table.items[i];
        if (options->settings[i].source == SOURCE_NONE || (traits && !(option->traits & traits))) continue;
        json_object_object_add(object, option->name, value_to_json(option, &options->settings[i].value));
    }
    return object;
}
