#include "options/help.h"

#include <string.h>

#include "options/value.h"

enum { HELP_COLUMN = 38, LINE_WIDTH = 110 };

bool options_ask_for_help(int count, const char *const *arguments) {
    for (int i = 0; i < count; i++) {
        if (words_include("--help -h", arguments[i])) return true;
    }
    return false;
}

/* "--seq-length N". */
static const char *usage_of(Arena *arena, const Option *option) {
    static const char *const by_type[] = {
        [OPTION_INT] = "N", [OPTION_NUMBER] = "X", [OPTION_TEXT] = "TEXT", [OPTION_LIST] = "ITEM"};
    if (option->type == OPTION_SWITCH) return arena_printf(arena, "--%s", option->name);
    const char *placeholder = option->choices ? "NAME" : by_type[option->type];
    return arena_printf(arena, "--%s %s%s", option->name, option->placeholder ? option->placeholder : placeholder,
                        option->type == OPTION_LIST ? "..." : "");
}

/* The help, the choices and the other spellings, as sentences. */
static const char *description_of(Arena *arena, const Option *option) {
    const char *text = arena_printf(arena, "%s%s", option->help, text_ends_with(option->help, ".") ? "" : ".");
    const StringList choices = option_choices(arena, option), aliases = words_of(arena, option->aliases);
    if (choices.count > 0) text = arena_printf(arena, "%s One of: %s.", text, words_joined(arena, choices, ", "));
    if (aliases.count > 0) text = arena_printf(arena, "%s Also --%s.", text, words_joined(arena, aliases, ", --"));
    return text;
}

/* NULL if there is none worth showing. */
static const char *default_of(const Option *option) {
    return option->type == OPTION_SWITCH && strcmp(option->initial, "false") == 0 ? NULL : option->initial;
}

static void write_help_entry(FILE *stream, Arena *arena, const Option *option) {
    StringList words = words_of(arena, description_of(arena, option));
    if (default_of(option)) LIST_PUSH(arena, words, arena_printf(arena, "[%s]", default_of(option)));
    int column = fprintf(stream, "  %s", usage_of(arena, option));
    for (int64_t i = 0; i < words.count; i++) {
        const bool fits = i == 0 ? column < HELP_COLUMN : column + (int)strlen(words.items[i]) < LINE_WIDTH;
        if (!fits) {
            fputc('\n', stream);
            column = 0;
        }
        column += fprintf(stream, "%*s %s", (int)max_i64(0, HELP_COLUMN - column), "", words.items[i]);
    }
    fputc('\n', stream);
}

void options_write_help(FILE *stream, Command command) {
    Arena *arena = arena_new();
    const OptionTable table = option_table(arena);
    const char *heading = NULL;
    for (int64_t i = 0; i < table.count; i++) {
        const Option *option = &table.items[i];
        if (!(option->commands & command) || option->group) continue;
        if (option->heading != heading) fprintf(stream, "\n%s:\n", option->heading);
        heading = option->heading;
        write_help_entry(stream, arena, option);
    }
    if (command & COMMANDS_ALL)
        fputs("\nMegatron's other flags are ignored or refused: `braid flags --megatron` lists them.\n", stream);
    arena_free(arena);
}

static void write_escaped(FILE *stream, const char *text, const char *special) {
    for (const char *c = text; *c; c++) {
        if (strchr(special, *c)) fputc('\\', stream);
        fputc(*c, stream);
    }
}

static void write_cell(FILE *stream, const char *text) {
    fputc(' ', stream);
    write_escaped(stream, text, "|*<");
    fputs(" |", stream);
}

static void write_reference_row(FILE *stream, Arena *arena, const Option *option) {
    const char *description = description_of(arena, option);
    if (option->range) {
        description = arena_printf(arena, "%s Must be %s.", description, range_in_words(arena, option->range));
    }
    unsigned commands = option->commands;
    if (commands & COMMAND_TRAIN) commands &= ~(unsigned)(COMMAND_PEEK | COMMAND_PLAN | COMMAND_CHECK);
    fputs("| `", stream);
    write_escaped(stream, usage_of(arena, option), "|"); /* a bar ends a cell inside backticks too */
    fputs("` |", stream);
    write_cell(stream, default_of(option) ? default_of(option) : "");
    write_cell(stream, description);
    write_cell(stream, option->commands == COMMANDS_ALL ? "all" : command_names(arena, commands));
    fputc('\n', stream);
}

static const char reference_introduction[] =
    "# Options\n\n"
    "<!-- Generated from the tables in src/options/. -->\n\n"
    "    braid COMMAND [run.yaml] [--flag VALUE | --flag=VALUE]...\n\n"
    "- A flag wins over the run file, the run file over the configuration of `--model`, and that over `--preset`.\n"
    "- A run file has one `name: value` a line, with dashes or underscores. A list is `[a, b]`; `null` sets nothing.\n"
    "  Quote a layer pattern, since YAML gives `*` a meaning of its own.\n"
    "- `--flag=false` turns a switch off. A whole number may be written as `1e6`. Of a repeated flag the last counts.\n"
    "- `--flag+=ITEM` adds to a list that was begun on the command line, whatever the item looks like.\n"
    "- `peek`, `plan` and `check` take every flag of `train`. Any other command refuses a flag that it has no use for, "
    "but reads\n"
    "  the run file of a training run, and says which of its options it left out.\n"
    "- Megatron's other flags are ignored or refused: [megatron.md](megatron.md#flags) lists them.\n";

void options_write_reference(FILE *stream) {
    Arena *arena = arena_new();
    const OptionTable table = option_table(arena);
    fputs(reference_introduction, stream);
    for (int64_t i = 0; i < table.count && !table.items[i].group; i++) {
        const Option *option = &table.items[i];
        if (i == 0 || option->heading != table.items[i - 1].heading) {
            fprintf(stream, "\n## %s\n\n| flag | default | meaning | commands |\n| --- | --- | --- | --- |\n",
                    option->heading);
        }
        write_reference_row(stream, arena, option);
    }
    arena_free(arena);
}

/* Options [first, end) share a topic or a group. */
static void write_megatron_row(FILE *stream, Arena *arena, const Option *first, const Option *end) {
    StringList names = {0};
    for (const Option *option = first; option < end; option++) {
        const char *name = arena_printf(arena, "`--%s`", option->name);
        if (option->harmless) name = arena_printf(arena, "%s (unless %s)", name, option->harmless);
        if (option->commands & COMMAND_TRAIN) LIST_PUSH(arena, names, name);
    }
    if (names.count == 0) return;
    const char *fate = first->traits & TRAIT_REFUSED ? "refused" : "ignored";
    fprintf(stream, "| %s | %s | %s |\n", first->group ? fate : "honoured", first->group ? first->help : first->heading,
            words_joined(arena, names, " "));
}

void options_write_megatron_table(FILE *stream) {
    Arena *arena = arena_new();
    const OptionTable table = option_table(arena);
    fputs("| fate | topic or reason | flags |\n| --- | --- | --- |\n", stream);
    for (const Option *first = table.items, *end = first; first < table.items + table.count; first = end) {
        while (end < table.items + table.count && end->heading == first->heading && end->group == first->group) end++;
        write_megatron_row(stream, arena, first, end);
    }
    arena_free(arena);
}
