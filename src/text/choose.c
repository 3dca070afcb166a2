/* Which tokenizer the options and the model ask for. */
#include "base/log.h"
#include "formats/hub.h"
#include "text/chat_template.h"

typedef struct Choice {
    Arena *arena;
    const Options *options;
    const char *type;
    const char *model_directory; /* optional */
    Error *err;
} Choice;

static bool check_null_size(const Choice *c, long long size) {
    if (options_given(c->options, "tokenizer-model")) {
        return user_error(c->err, "--tokenizer-type NullTokenizer reads no --tokenizer-model.\nDrop one of the two.");
    }
    if (!options_has(c->options, "vocab-size")) {
        return user_error(c->err, "--tokenizer-type NullTokenizer does not know how many ids there are.\n"
                                  "Pass --vocab-size.");
    }
    return (size >= 1 && size <= MAX_VOCABULARY) ||
           user_error(c->err, "--vocab-size is %lld, but NullTokenizer takes 1 to %d.", size, MAX_VOCABULARY);
}

static Tokenizer *open_null(const Choice *c) {
    const long long size = options_int(c->options, "vocab-size");
    if (!check_null_size(c, size)) return NULL;
    const bool named = options_has(c->options, "null-tokenizer-eod-id");
    const long long end = named ? options_int(c->options, "null-tokenizer-eod-id") : size - 1;
    if (end >= size) {
        error_set(c->err, ERROR_USER,
                  "--null-tokenizer-eod-id is %lld, but --vocab-size is %lld.\nPass an id from 0 to %lld.", end, size,
                  size - 1);
        return NULL;
    }
    Tokenizer *tokenizer = tokenizer_null(c->arena, (int32_t)size, (int32_t)end);
    tokenizer->pad_token = (int32_t)options_int(c->options, "null-tokenizer-pad-id");
    tokenizer->pad_is_shared = tokenizer->pad_token == end;
    return tokenizer;
}

/* --tokenizer-model, else the model's directory if it has `file`. */
static const char *find_source(const Choice *c, const char *file) {
    const char *path = options_text(c->options, "tokenizer-model");
    if (path) {
        path = hub_resolve(c->arena, path, HUB_SMALL_FILES, c->err);
        if (!path) error_prefix(c->err, "--tokenizer-model");
        return path;
    }
    if (file && c->model_directory && path_exists(path_join(c->arena, c->model_directory, file)))
        return c->model_directory;
    error_set(c->err, ERROR_USER, "--tokenizer-type %s has no file to read.\nPass --tokenizer-model.", c->type);
    return NULL;
}

static Tokenizer *open_hugging_face(const Choice *c) {
    const char *path = find_source(c, "tokenizer.json");
    return path ? tokenizer_load(c->arena, path, c->err) : NULL;
}

static Tokenizer *open_sentencepiece(const Choice *c) {
    const char *path = find_source(c, "tokenizer.model");
    return path ? tokenizer_sentencepiece(c->arena, path, c->err) : NULL;
}

static Tokenizer *open_tiktoken(const Choice *c) {
    const char *path = find_source(c, NULL);
    return path ? tokenizer_tiktoken(c->arena, path, c->options, c->err) : NULL;
}

/* Without the two files it is GPT-2's own, as in Megatron. */
static Tokenizer *open_gpt2(const Choice *c) {
    const char *vocabulary = options_text(c->options, "vocab-file"), *merges = options_text(c->options, "merge-file");
    if (!vocabulary != !merges) {
        error_set(c->err, ERROR_USER,
                  "--vocab-file and --merge-file go together.\nPass both, or neither for GPT-2's own.");
        return NULL;
    }
    if (!vocabulary) {
        const char *name = options_text(c->options, "tokenizer-model");
        const char *directory = hub_resolve(c->arena, name ? name : "openai-community/gpt2", HUB_SMALL_FILES, c->err);
        if (!directory) {
            error_prefix(c->err, "--tokenizer-type %s without --vocab-file", c->type);
            return NULL;
        }
        vocabulary = path_join(c->arena, directory, "vocab.json");
        merges = path_join(c->arena, directory, "merges.txt");
    }
    return tokenizer_gpt2(c->arena, vocabulary, merges, options_list(c->options, "tokenizer-special-tokens"), c->err);
}

typedef struct Kind {
    const char *types; /* Megatron's names for it */
    Tokenizer *(*open)(const Choice *c);
    const char *flags; /* that only some kinds read */
} Kind;

static const Kind kinds[] = {
    {"HuggingFaceTokenizer", open_hugging_face},
    {"NullTokenizer", open_null, "null-tokenizer-eod-id null-tokenizer-pad-id"},
    {"SentencePieceTokenizer GPTSentencePieceTokenizer Llama2Tokenizer", open_sentencepiece},
    {"TikTokenizer", open_tiktoken, "tiktoken-pattern tiktoken-num-special-tokens tokenizer-special-tokens"},
    {"GPT2BPETokenizer", open_gpt2, "vocab-file merge-file tokenizer-special-tokens"},
};

/* Launch scripts often keep the flags of a tokenizer that they no longer use, and Megatron passes over most. */
static bool check_flags(const Choice *c, const Kind *chosen) {
    for (size_t k = 0; k < COUNT(kinds); k++) {
        const StringList flags = words_of(c->arena, kinds[k].flags);
        for (int64_t i = 0; i < flags.count; i++) {
            const char *flag = flags.items[i];
            if (!options_given(c->options, flag) || (chosen && words_include(chosen->flags, flag))) continue;
            if (!chosen || words_include("null-tokenizer-eod-id tokenizer-special-tokens", flag))
                return user_error(c->err, "--%s needs --tokenizer-type %s.", flag, kinds[k].types);
            log_warning("--%s has no effect on a %s.", flag, c->type);
        }
    }
    return true;
}

/* NULL if nothing names a tokenizer. */
static const char *infer_type(const Choice *c) {
    const char *path = options_text(c->options, "tokenizer-model");
    if (options_has(c->options, "tokenizer-type")) return options_text(c->options, "tokenizer-type");
    if (!path && (options_has(c->options, "vocab-file") || options_has(c->options, "merge-file")))
        return "GPT2BPETokenizer";
    const char *source = path ? path : c->model_directory;
    if (!source) return NULL;
    if (path_exists(path_join(c->arena, source, "tokenizer.json"))) return "HuggingFaceTokenizer";
    if (directory_has_sentencepiece(c->arena, source)) return "SentencePieceTokenizer";
    if (!path) return NULL;
    return path_has_extension(path, ".model") ? "SentencePieceTokenizer" : "HuggingFaceTokenizer";
}

/* Without this, a model whose tokenizer comes in another form would silently be fed bytes. What is put around a text
 * is then not in the file, so the user must say how it is to be read. */
static bool has_no_older_tokenizer(Arena *arena, const char *directory, Error *err) {
    static const char *const files[] = {"tokenizer.model", "tiktoken.model", "vocab.json", "tekken.json"};
    for (size_t i = 0; i < COUNT(files); i++) {
        if (!path_exists(path_join(arena, directory, files[i]))) continue;
        return user_error(err,
                          "%s has %s but no tokenizer.json.\n"
                          "Write one with transformers' AutoTokenizer.save_pretrained, or pass --tokenizer-type.",
                          directory, files[i]);
    }
    return true;
}

static bool open_chosen(Choice *c, int64_t vocabulary, Tokenizer **tokenizer) {
    c->type = infer_type(c);
    const Kind *kind = NULL;
    for (size_t k = 0; c->type && k < COUNT(kinds); k++) {
        if (words_include(kinds[k].types, c->type)) kind = &kinds[k];
    }
    REQUIRE(kind || !c->type);
    if (!check_flags(c, kind)) return false;
    if (kind) {
        *tokenizer = kind->open(c);
        return *tokenizer != NULL;
    }
    if (c->model_directory && !has_no_older_tokenizer(c->arena, c->model_directory, c->err)) return false;
    if (vocabulary == 0 || vocabulary > UINT8_MAX) *tokenizer = tokenizer_bytes(c->arena);
    return true;
}

bool tokenizer_is_named(const Options *options) {
    return options_has(options, "tokenizer-model") || options_has(options, "vocab-file") ||
           options_is(options, "tokenizer-type", "NullTokenizer");
}

bool tokenizer_choose(Arena *arena, const Options *options, const char *model_directory, int64_t vocabulary,
                      Tokenizer **tokenizer, Error *err) {
    *tokenizer = NULL;
    Choice choice = {.arena = arena, .options = options, .model_directory = model_directory, .err = err};
    if (!open_chosen(&choice, vocabulary, tokenizer)) return false;
    if (*tokenizer) {
        if (options_switch(options, "allow-ambiguous-pad-tokens")) (*tokenizer)->pad_is_shared = false;
        return chat_template_choose(arena, options, *tokenizer, err);
    }
    return !options_has(options, "chat-template") ||
           user_error(err, "--chat-template makes text, but the model has no tokenizer.\nPass --tokenizer-model.");
}
