/* The words of a command line. */
#include <string.h>

#include "base/input.h"
#include "base/log.h"
#include "options/older.h"
#include "options/presets.h"
#include "options/store.h"

enum { MAX_RUN_FILE_BYTES = 4 << 20 };

typedef struct Arguments {
    const char *const *words;
    int count, next;
    const char **spellings; /* by option: its name or the alias that was used, or NULL */
} Arguments;

/* Negative numbers and layer patterns such as "--*-" also start with dashes, but no lower-case letter follows them.
 * Megatron once had a --DDP-impl. */
static bool is_flag(const char *word) {
    const size_t dashes = strspn(word, "-");
    return (dashes == 1 || dashes == 2) &&
           ((word[dashes] >= 'a' && word[dashes] <= 'z') || text_starts_with(word, "--DDP-")) &&
           strcspn(word, " \n") >= strcspn(word, "=");
}

static bool takes_next(const Option *option, const Arguments *arguments, int64_t taken) {
    if (arguments->next == arguments->count) return false;
    const char *word = arguments->words[arguments->next];
    if (is_flag(word) || (taken > 0 && option->type != OPTION_LIST)) return false;
    return option->type != OPTION_SWITCH || words_include("true false True False", word);
}

/* A flag may be repeated, but two names for one option are more likely two scripts pasted together. */
static bool check_one_spelling(const Options *options, const Option *option, char *spelling, Arguments *arguments,
                               Error *err) {
    for (char *c = strchr(spelling, '_'); c; c = strchr(c, '_')) *c = '-';
    const char **earlier = &arguments->spellings[option - options->table.items];
    if (*earlier && !option_is_family(option) && strcmp(*earlier, spelling) != 0) {
        return user_error(err, "--%s and --%s are two names for one option.\nKeep one.", *earlier, spelling);
    }
    const bool joins = *earlier && option_is_family(option);
    *earlier = joins ? arena_printf(options->arena, "%s, --%s", *earlier, spelling) : spelling;
    return true;
}

static bool read_flag(Options *options, Command command, Arguments *arguments, Error *err) {
    Arena *arena = options->arena;
    const char *word = arguments->words[arguments->next++];
    const char *start = word + strspn(word, "-"), *equals = strchr(start, '=');
    char *spelling = arena_strndup(arena, start, strcspn(start, "="));
    const bool appends = equals && text_ends_with(spelling, "+");
    if (appends) spelling[strlen(spelling) - 1] = '\0';
    const Option *option = option_find(&options->table, spelling, err);
    if (!option || !check_one_spelling(options, option, spelling, arguments, err)) return false;
    if (word[1] != '-') return user_error(err, "%s needs two dashes: --%s.", word, start);
    if (!option_check_command(arena, option, command, err)) return false;

    if (appends && option->type != OPTION_LIST)
        return user_error(err, "--%s takes one value, not a list.", option->name);

    StringList words = {0};
    if (appends && options_source(options, option->name) == SOURCE_FLAG) words = options_list(options, option->name);
    if (equals) LIST_PUSH(arena, words, equals + 1);
    while (takes_next(option, arguments, words.count)) LIST_PUSH(arena, words, arguments->words[arguments->next++]);
    if (words.count == 0 && (option->type == OPTION_SWITCH || option_is_family(option)))
        LIST_PUSH(arena, words, "true");
    if (words.count == 0) {
        return user_error(err, "--%s needs a value.\nWrite --%s VALUE, or --%s=VALUE if it looks like a flag.",
                          option->name, option->name, option->name);
    }
    return options_assign(options, option, words, SOURCE_FLAG, err);
}

static bool read_run_file(Options *options, Command command, const char *path, Error *err) {
    if (!path_exists(path) || path_is_directory(path)) {
        return user_error(err, "there is no run file %s.\nAny other value needs its flag, as in --model %s.", path,
                          path);
    }
    Bytes yaml;
    return input_text(options->arena, path, MAX_RUN_FILE_BYTES, &yaml, err) &&
           options_read_yaml(options, command, path, yaml, SOURCE_RUN_FILE, err);
}

static bool read_preset(Options *options, Command command, const char *name, Error *err) {
    StringList names = {0};
    for (const Preset *preset = presets; preset->name; preset++) {
        LIST_PUSH(options->arena, names, preset->name);
        if (strcmp(preset->name, name) != 0) continue;
        const Bytes yaml = {preset->yaml, strlen(preset->yaml)};
        return options_read_yaml(options, command, name, yaml, SOURCE_PRESET, err);
    }
    return user_error(err, "--preset cannot be '%s'.\nChoose from: %s.", name,
                      words_joined(options->arena, names, ", "));
}

/* `spellings` has the words that were given for a family of flags. */
static void report_ignored(const Options *options, const char *const *spellings) {
    StringList names = {0};
    for (OptionType type = OPTION_SWITCH; type <= OPTION_LIST; type++) {
        for (int64_t i = 0; i < options->table.count; i++) {
            const Option *option = &options->table.items[i];
            if (option->type == type && option->traits & TRAIT_IGNORED &&
                options->settings[i].source >= SOURCE_RUN_FILE)
                LIST_PUSH(options->arena, names, spellings[i] ? spellings[i] : option->name);
        }
    }
    if (names.count > 0)
        log_info("Ignored, since they only pick an implementation: --%s", words_joined(options->arena, names, ", --"));
}

static const Option *taker_of_bare_words(const OptionTable *table, Command command) {
    for (const Option *option = table->items; option < table->items + table->count; option++) {
        if (option->takes_bare_words && option->commands & command) return option;
    }
    return NULL;
}

bool options_parse(Options *options, Command command, int count, const char *const *arguments, Error *err) {
    const Option *taker = taker_of_bare_words(&options->table, command);
    const char *run_file = NULL;
    const char **spellings = ARENA_ARRAY(options->arena, const char *, options->table.count);
    for (Arguments rest = {arguments, count, .spellings = spellings}; rest.next < count;) {
        const char *word = arguments[rest.next];
        if (is_flag(word)) {
            if (!read_flag(options, command, &rest, err)) return false;
            continue;
        }
        if (taker) {
            if (!options_set(options, taker->name, arguments[rest.next++], SOURCE_FLAG, err)) return false;
            continue;
        }
        const bool is_yaml = path_has_extension(word, ".yaml") || path_has_extension(word, ".yml");
        if (is_yaml && run_file) return user_error(err, "%s and %s are two run files.\nKeep one.", run_file, word);
        if (!is_yaml && rest.next > 0) {
            return user_error(err, "'%s', after '%s', belongs to no flag.\nQuote a value that has spaces or a '*'.",
                              word, arguments[rest.next - 1]);
        }
        run_file = word;
        rest.next++;
    }
    if (run_file && !read_run_file(options, command, run_file, err)) return false;
    report_ignored(options, spellings);
    const char *preset = options_text(options, "preset");
    return (!preset || read_preset(options, command, preset, err)) &&
           options_settle_older(options->arena, options, err);
}
