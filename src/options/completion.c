#include "options/completion.h"

#include <string.h>

#include "options/table.h"

/* Both shells share a function that sets `offers` from the command, the previous word and the word in hand. It fails
 * where a file's name is the best guess. What follows it hands the offers to the shell. */
static const char bash_ending[] =
    "_braid() {\n"
    "    local word=${COMP_WORDS[COMP_CWORD]} previous=${COMP_WORDS[COMP_CWORD - 1]} command= offers\n"
    "    ((COMP_CWORD > 1)) && command=${COMP_WORDS[1]}\n"
    "    [[ $word == = ]] && word=\n"
    "    [[ $previous == = ]] && previous=${COMP_WORDS[COMP_CWORD - 2]}\n"
    "    COMPREPLY=()\n"
    "    _braid_offers \"$command\" \"$previous\" \"$word\" || return 0\n"
    "    mapfile -t COMPREPLY < <(compgen -W \"$offers\" -- \"$word\")\n"
    "}\n"
    "complete -o default -F _braid braid\n";

static const char zsh_ending[] =
    "_braid() {\n"
    "    local previous=${words[CURRENT - 1]} command= offers\n"
    "    ((CURRENT > 2)) && command=${words[2]}\n"
    "    compset -P 1 '--*=' && previous=${IPREFIX%=}\n"
    "    if _braid_offers \"$command\" \"$previous\" \"$PREFIX\"; then compadd -- ${=offers}; else _files; fi\n"
    "}\n"
    "if [[ ${zsh_eval_context[-1]} == loadautofunc ]]; then _braid \"$@\"; else compdef _braid braid; fi\n";

/* Like --help, this leaves out Megatron's ignored and refused flags. */
static const char *flags_of(Arena *arena, const OptionTable *table, Command command) {
    StringList flags = {0};
    for (const Option *option = table->items; option < table->items + table->count; option++) {
        if (!(option->commands & command) || option->group || option_is_family(option)) continue;
        LIST_PUSH(arena, flags, arena_printf(arena, "--%s", option->name));
        const StringList aliases = words_of(arena, option->aliases);
        for (int64_t i = 0; i < aliases.count; i++)
            LIST_PUSH(arena, flags, arena_printf(arena, "--%s", aliases.items[i]));
    }
    return words_joined(arena, flags, " ");
}

static void write_offers(FILE *stream, Arena *arena, unsigned commands, const char *other_words) {
    const OptionTable table = option_table(arena);
    StringList names = {0};
    fputs("_braid_offers() {\n    case \"$1 $3\" in\n", stream);
    for (unsigned rest = commands; rest; rest &= rest - 1) {
        const Command command = (Command)(1U << __builtin_ctz(rest));
        LIST_PUSH(arena, names, command_name(command));
        fprintf(stream, "    '%s -'*) offers='--help %s'; return ;;\n", command_name(command),
                flags_of(arena, &table, command));
    }
    fprintf(stream, "    ' '*) offers='%s %s'; return ;;\n", words_joined(arena, names, " "), other_words);
    fputs("    esac\n    case $2 in\n    completion) offers='bash zsh' ;;\n", stream);
    for (const Option *option = table.items; option < table.items + table.count; option++) {
        const StringList choices = option_choices(arena, option);
        if (choices.count > 0)
            fprintf(stream, "    --%s) offers='%s' ;;\n", option->name, words_joined(arena, choices, " "));
    }
    fputs("    *) return 1 ;;\n    esac\n}\n", stream);
}

bool options_write_completion(FILE *stream, const char *shell, unsigned commands, const char *other_words, Error *err) {
    const bool is_zsh = strcmp(shell, "zsh") == 0;
    if (!is_zsh && strcmp(shell, "bash") != 0)
        return user_error(err, "completion needs a shell's name.\nWrite `braid completion bash`, or zsh.");
    Arena *arena = arena_new();
    if (is_zsh) fputs("#compdef braid\n", stream);
    write_offers(stream, arena, commands, other_words);
    fputs(is_zsh ? zsh_ending : bash_ending, stream);
    arena_free(arena);
    return true;
}
