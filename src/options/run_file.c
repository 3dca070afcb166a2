/* Run files: one YAML mapping from the names of options to values or lists of values. */
#include <string.h>
#include <yaml.h>

#include "base/input.h"
#include "base/log.h"
#include "options/store.h"

enum { MAX_NESTING = 16, MAX_REFERENCES = 256 };

typedef struct RunFile {
    Options *options;
    Command command;
    OptionSource source;
    const char *place;
    Bytes text;
    yaml_document_t document;
    size_t *lines;     /* where each option of the table was set, or 0 */
    StringList unused; /* training options that the command has no use for */
} RunFile;

static bool syntax_error(const RunFile *file, const yaml_parser_t *parser, Error *err) {
    const char *place = file->place;
    const char *problem = parser->problem ? parser->problem : "it cannot be read";
    if (parser->error == YAML_READER_ERROR) {
        return user_error(err, "%s:%lld: this is not a YAML text: %s.\nSave the run file as UTF-8.", place,
                          (long long)line_at(file->text.data, parser->problem_offset), problem);
    }
    const size_t line = parser->problem_mark.line + 1;
    if (strstr(problem, "alias") || (parser->context && strstr(parser->context, "alias"))) {
        return user_error(err, "%s:%zu: YAML takes a value that starts with '*' for an alias.\nQuote it, as in '*-*-'.",
                          place, line);
    }
    return user_error(err, "%s:%zu: this is not valid YAML: %s.\nWrite one 'name: value' a line, and quote patterns.",
                      place, line, problem);
}

/* NULL unless the node is a scalar that a C string can hold. */
static const char *scalar_text(const yaml_node_t *node) {
    if (node->type != YAML_SCALAR_NODE) return NULL;
    const char *text = (const char *)node->data.scalar.value;
    return strlen(text) == node->data.scalar.length ? text : NULL;
}

static bool is_unquoted(const yaml_node_t *node, const char *text) {
    const char *found = scalar_text(node);
    return found && node->data.scalar.style == YAML_PLAIN_SCALAR_STYLE && strcmp(found, text) == 0;
}

static bool read_words(RunFile *file, const Option *option, const yaml_node_t *node, StringList *words, Error *err) {
    if (is_unquoted(node, "")) return user_error(err, "%s has no value.\nGive it one, or remove it.", option->name);
    const bool is_list = node->type == YAML_SEQUENCE_NODE && option->type == OPTION_LIST;
    const ptrdiff_t count = is_list ? node->data.sequence.items.top - node->data.sequence.items.start : 1;
    for (ptrdiff_t i = 0; i < count; i++) {
        const char *text =
            scalar_text(is_list ? yaml_document_get_node(&file->document, node->data.sequence.items.start[i]) : node);
        if (!text) {
            return user_error(err, "%s takes %s.\nRun files are flat; quote a value that has brackets or a colon.",
                              option->name, option->type == OPTION_LIST ? "a list of plain values" : "one plain value");
        }
        LIST_PUSH(file->options->arena, *words, text);
    }
    return true;
}

static bool read_entry(RunFile *file, const yaml_node_t *key, const yaml_node_t *node, Error *err) {
    Options *options = file->options;
    const char *name = scalar_text(key);
    if (!name) return user_error(err, "a key must be the name of an option.");
    const Option *option = option_find(&options->table, name + strspn(name, "-"), err);
    if (!option) return false;
    size_t *line = &file->lines[option - options->table.items];
    if (*line && !option_is_family(option))
        return user_error(err, "%s was already set on line %zu.\nKeep one.", option->name, *line);
    *line = key->start_mark.line + 1;
    if (is_unquoted(node, "null") || is_unquoted(node, "~")) return true;

    StringList words = {0};
    if (!read_words(file, option, node, &words, err)) return false;
    if (option->commands & file->command) return options_assign(options, option, words, file->source, err);
    if (file->source == SOURCE_RUN_FILE && !(option->commands & COMMAND_TRAIN)) {
        return option_check_command(options->arena, option, file->command, err);
    }
    LIST_PUSH(options->arena, file->unused, option->name);
    Value ignored;
    return value_parse(options->arena, option, words, &ignored, err);
}

static bool read_document(RunFile *file, Error *err) {
    const yaml_node_t *root = yaml_document_get_root_node(&file->document);
    if (!root || is_unquoted(root, "")) return true;
    if (root->type != YAML_MAPPING_NODE) {
        return user_error(err, "%s:%zu: this is not a run file.\nWrite one 'name: value' a line, as in 'seed: 1'.",
                          file->place, root->start_mark.line + 1);
    }
    for (const yaml_node_pair_t *pair = root->data.mapping.pairs.start; pair < root->data.mapping.pairs.top; pair++) {
        const yaml_node_t *key = yaml_document_get_node(&file->document, pair->key);
        if (!read_entry(file, key, yaml_document_get_node(&file->document, pair->value), err)) {
            return error_context(err, "%s:%zu", file->place, key->start_mark.line + 1);
        }
    }
    return true;
}

/* Several documents read as one, so a key cannot hide behind a "---". */
static bool read_documents(RunFile *file, yaml_parser_t *parser, Error *err) {
    for (bool more = true; more;) {
        if (!yaml_parser_load(parser, &file->document)) return syntax_error(file, parser, err);
        more = yaml_document_get_root_node(&file->document) != NULL;
        const bool ok = read_document(file, err);
        yaml_document_delete(&file->document);
        if (!ok) return false;
    }
    return true;
}

/* libyaml's time grows with the square of the nesting, and of the count of anchors and directives. So those are counted
 * first, token by token. A mistake in the syntax is left for the parser to report. */
static bool check_limits(RunFile *file, yaml_parser_t *parser, Error *err) {
    int blocks = 0, references = 0;
    for (yaml_token_t token; yaml_parser_scan(parser, &token);) {
        const yaml_token_type_t type = token.type;
        const size_t line = token.start_mark.line + 1;
        yaml_token_delete(&token);
        if (type == YAML_STREAM_END_TOKEN) break;
        blocks += type == YAML_BLOCK_MAPPING_START_TOKEN || type == YAML_BLOCK_SEQUENCE_START_TOKEN;
        blocks -= type == YAML_BLOCK_END_TOKEN;
        references += type == YAML_ANCHOR_TOKEN || type == YAML_ALIAS_TOKEN || type == YAML_TAG_DIRECTIVE_TOKEN;
        if (blocks + parser->flow_level > MAX_NESTING) {
            return user_error(err, "%s:%zu: this is nested deeper than the limit of %d levels.\nRun files are flat.",
                              file->place, line, MAX_NESTING);
        }
        if (references > MAX_REFERENCES) {
            return user_error(err, "%s:%zu: the limit is %d anchors, aliases and directives.\nWrite the values out.",
                              file->place, line, MAX_REFERENCES);
        }
    }
    return true;
}

static bool run_parser(RunFile *file, bool (*read)(RunFile *, yaml_parser_t *, Error *), Error *err) {
    yaml_parser_t parser;
    if (!yaml_parser_initialize(&parser)) return system_error(err, "there is no memory left to read %s.", file->place);
    yaml_parser_set_input_string(&parser, (const unsigned char *)file->text.data, file->text.size);
    const bool ok = read(file, &parser, err);
    yaml_parser_delete(&parser);
    return ok;
}

bool options_read_yaml(Options *options, Command command, const char *place, Bytes yaml, OptionSource source,
                       Error *err) {
    RunFile file = {options, command, source, place, yaml};
    file.lines = ARENA_ARRAY(options->arena, size_t, options->table.count);
    const bool ok = run_parser(&file, check_limits, err) && run_parser(&file, read_documents, err);
    if (ok && source == SOURCE_RUN_FILE && file.unused.count > 0) {
        log_info("%s: %s has no use for %s", place, command_name(command),
                 words_joined(options->arena, file.unused, ", "));
    }
    return ok;
}
