/* braid prepare: text to Megatron's .bin and .idx. */
#include <glob.h>
#include <string.h>
#include <sys/stat.h>

#include "base/log.h"
#include "cli/commands.h"
#include "data/fragments.h"
#include "data/paths.h"
#include "formats/hub.h"
#include "formats/indexed.h"

/* The pair of files for one of --json-keys. */
typedef struct Target {
    const char *prefix;
    IndexedWriter *writer;
    int64_t documents, tokens;
} Target;

/* Megatron's scripts quote a pattern, so that it reaches the program unexpanded. */
static bool expand_input(Arena *arena, const char *input, DataFiles *files, Error *err) {
    glob_t matches;
    if (path_exists(input) || glob(input, 0, NULL, &matches) != 0) return paths_expand(arena, input, files, err);
    bool ok = true;
    for (size_t i = 0; ok && i < matches.gl_pathc; i++) {
        ok = paths_expand(arena, arena_strdup(arena, matches.gl_pathv[i]), files, err);
    }
    globfree(&matches);
    return ok;
}

static bool list_inputs(Arena *arena, const Options *options, StringList *paths, Error *err) {
    const StringList inputs = options_list(options, "input");
    if (inputs.count == 0)
        return user_error(err, "there is nothing to prepare.\nPass --input with text or JSON Lines.");
    DataFiles files = {0};
    for (int64_t i = 0; i < inputs.count; i++) {
        if (!expand_input(arena, inputs.items[i], &files, err)) return false;
    }
    for (int64_t i = 0; i < files.count; i++) {
        if (files.items[i].indexed) {
            return user_error(err, "%s.bin is tokenised already.\nLeave it out of --input.", files.items[i].path);
        }
        LIST_PUSH(arena, *paths, files.items[i].path);
    }
    return true;
}

/* The tokenizer that the options name, else that of --model, else bytes. */
static bool choose_tokenizer(Arena *arena, const Options *options, Tokenizer **tokenizer, Error *err) {
    const char *model = options_text(options, "model"), *directory = NULL;
    if (model && !tokenizer_is_named(options)) {
        directory = hub_resolve(arena, model, HUB_SMALL_FILES, err);
        if (!directory) return error_context(err, "--model");
        if (!path_is_directory(directory)) directory = path_parent(arena, directory);
        if (!path_exists(path_join(arena, directory, "tokenizer.json")) &&
            !path_exists(path_join(arena, directory, "tokenizer.model"))) {
            return user_error(err,
                              "--model: %s has no tokenizer.json.\nPass --tokenizer-model, or neither flag for bytes.",
                              directory);
        }
    }
    return tokenizer_choose(arena, options, directory, 0, tokenizer, err);
}

static bool choose_encoding(Arena *arena, const Options *options, Encoding *encoding, Error *err) {
    Tokenizer *tokenizer;
    if (!choose_tokenizer(arena, options, &tokenizer, err)) return false;
    *encoding = encoding_from_options(options, (Vocabulary){tokenizer, tokenizer_size(tokenizer)});
    encoding->keys_only = true; /* the format has no place for a loss mask */
    if (options_has(options, "workers")) encoding->threads = (int)options_int(options, "workers");
    encoding->end_texts = options_switch(options, "append-eod");
    if (!encoding->end_texts || tokenizer_end_token(tokenizer) >= 0) return true;
    return user_error(err, "--append-eod needs a token that ends a document, but the tokenizer has none.\n"
                           "Name one as eos_token in its tokenizer_config.json, or drop the flag.");
}

static bool open_targets(Arena *arena, const char *prefix, const Encoding *encoding, Target *targets, Error *err) {
    for (int64_t k = 0; k < encoding->keys.count; k++) {
        Target *target = &targets[k];
        target->prefix = arena_printf(arena, "%s_%s_document", prefix, encoding->keys.items[k]);
        for (int64_t other = 0; other < k; other++) {
            if (strcmp(targets[other].prefix, target->prefix) != 0) continue;
            return user_error(err, "--json-keys names \"%s\" twice.", encoding->keys.items[k]);
        }
        if (!directory_create(path_parent(arena, target->prefix), err)) return false;
        target->writer = indexed_create(arena, target->prefix, encoding->vocabulary.size, err);
        if (!target->writer) return false;
    }
    return true;
}

static bool write_fragments(Arena *arena, StringList paths, const Encoding *encoding, Target *targets, Error *err) {
    FragmentReader *reader = fragments_open(arena, paths, encoding);
    for (;;) {
        const Fragment *fragment;
        if (!fragments_next(reader, &fragment, err)) return false;
        if (!fragment) return true;
        Target *target = &targets[fragment->key];
        indexed_add_tokens(target->writer, fragment->ids, fragment->length);
        if (fragment->ends_sequence && !indexed_end_sequence(target->writer, err)) {
            return error_context(err, "%s", fragments_place(reader, arena, fragment));
        }
        if (fragment->ends_document) indexed_end_document(target->writer);
        target->tokens += fragment->length;
        target->documents += fragment->ends_document;
    }
}

/* Megatron deals the lines out to its partitions and joins their outputs, which the order here repeats. */
static bool write_parts(StringList paths, const Options *options, Encoding encoding, Target *targets, Error *err) {
    encoding.parts = options_switch(options, "keep-sequential-samples") ? 1 : options_int(options, "partitions");
    for (int64_t i = 0; encoding.parts > 1 && i < paths.count; i++) {
        struct stat status;
        if (stat(paths.items[i], &status) != 0 || S_ISREG(status.st_mode)) continue;
        return user_error(err,
                          "%s can be read only once, but --partitions reads it for each part.\n"
                          "Pass --keep-sequential-samples.",
                          paths.items[i]);
    }
    bool ok = true;
    for (; ok && encoding.part < encoding.parts; encoding.part++) {
        Arena *arena = arena_new();
        ok = write_fragments(arena, paths, &encoding, targets, err);
        arena_free(arena);
    }
    return ok;
}

static bool commit_targets(const Target *targets, StringList keys, Error *err) {
    for (int64_t k = 0; k < keys.count; k++) {
        if (targets[k].tokens == 0) return user_error(err, "--input holds no text for the key \"%s\".", keys.items[k]);
    }
    for (int64_t k = 0; k < keys.count; k++) {
        const Target *target = &targets[k];
        if (!indexed_commit(target->writer, err)) return false;
        log_info("Wrote %lld documents of %lld tokens. Give this to --data-path:", (long long)target->documents,
                 (long long)target->tokens);
        puts(target->prefix);
    }
    return true;
}

bool command_prepare(Arena *arena, Options *options, Error *err) {
    StringList paths = {0};
    if (!list_inputs(arena, options, &paths, err)) return false;
    const char *prefix = options_text(options, "output-prefix");
    if (!prefix) return user_error(err, "the output has no name.\nPass --output-prefix, such as data/corpus.");

    Encoding encoding;
    if (!choose_encoding(arena, options, &encoding, err)) return false;
    Target *targets = ARENA_ARRAY(arena, Target, encoding.keys.count);
    return open_targets(arena, prefix, &encoding, targets, err) &&
           write_parts(paths, options, encoding, targets, err) && commit_targets(targets, encoding.keys, err);
}
