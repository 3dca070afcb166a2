/* What all kinds of tokenizer share, and the choice among them. */
#include <string.h>

#include "base/random.h"
#include "formats/hub.h"
#include "text/chat_template.h"
#include "text/utf8.h"

static bool choose_null(Arena *arena, const Options *options, Tokenizer **tokenizer, Error *err) {
    if (options_given(options, "tokenizer-model")) {
        return user_error(err, "--tokenizer-type NullTokenizer reads no --tokenizer-model.\nDrop one of the two.");
    }
    if (!options_has(options, "vocab-size")) {
        return user_error(err, "--tokenizer-type NullTokenizer does not know how many ids there are.\n"
                               "Pass --vocab-size.");
    }
    const long long size = options_int(options, "vocab-size");
    if (size < 1 || size > MAX_VOCABULARY) {
        return user_error(err, "--vocab-size is %lld, but NullTokenizer takes 1 to %d.", size, MAX_VOCABULARY);
    }
    const bool named = options_has(options, "null-tokenizer-eod-id");
    const long long end = named ? options_int(options, "null-tokenizer-eod-id") : size - 1;
    if (end < 0 || end >= size) {
        return user_error(err, "--null-tokenizer-eod-id is %lld, but --vocab-size is %lld.\nPass an id from 0 to %lld.",
                          end, size, size - 1);
    }
    *tokenizer = tokenizer_null(arena, (int32_t)size, (int32_t)end);
    return true;
}

/* Without this, a model whose tokenizer comes in another form would silently be fed bytes. */
static bool has_no_older_tokenizer(Arena *arena, const char *directory, Error *err) {
    static const char *const files[] = {"tokenizer.model", "tiktoken.model", "vocab.json", "tekken.json"};
    for (size_t i = 0; i < COUNT(files); i++) {
        if (!path_exists(path_join(arena, directory, files[i]))) continue;
        return user_error(err,
                          "%s has %s but no tokenizer.json, which is the form that braid reads.\n"
                          "Write one with transformers' AutoTokenizer.save_pretrained, or pass --tokenizer-model.",
                          directory, files[i]);
    }
    return true;
}

static bool choose_kind(Arena *arena, const Options *options, const char *model_directory, int64_t vocabulary,
                        Tokenizer **tokenizer, Error *err) {
    *tokenizer = NULL;
    if (options_is(options, "tokenizer-type", "NullTokenizer")) return choose_null(arena, options, tokenizer, err);
    const char *type = options_text(options, "tokenizer-type");
    if (type && strcmp(type, "HuggingFaceTokenizer") != 0) {
        return user_error(err,
                          "--tokenizer-type %s is not supported.\n"
                          "Pass HuggingFaceTokenizer with --tokenizer-model, or NullTokenizer with --vocab-size.",
                          type);
    }
    if (options_given(options, "null-tokenizer-eod-id")) {
        return user_error(err, "--null-tokenizer-eod-id needs --tokenizer-type NullTokenizer.");
    }

    const char *path = options_text(options, "tokenizer-model");
    if (path) {
        path = hub_resolve(arena, path, HUB_SMALL_FILES, err);
        if (!path) return error_context(err, "--tokenizer-model");
    } else if (model_directory && path_exists(path_join(arena, model_directory, "tokenizer.json"))) {
        path = model_directory;
    }
    if (path) {
        *tokenizer = tokenizer_load(arena, path, err);
        return *tokenizer != NULL;
    }
    if (model_directory && !has_no_older_tokenizer(arena, model_directory, err)) return false;
    if (options_given(options, "tokenizer-type")) {
        return user_error(err, "--tokenizer-type HuggingFaceTokenizer has no tokenizer.json to read.\n"
                               "Pass --tokenizer-model with a path or a hub name.");
    }
    if (vocabulary == 0 || vocabulary > UINT8_MAX) *tokenizer = tokenizer_bytes(arena);
    return true;
}

bool tokenizer_choose(Arena *arena, const Options *options, const char *model_directory, int64_t vocabulary,
                      Tokenizer **tokenizer, Error *err) {
    if (!choose_kind(arena, options, model_directory, vocabulary, tokenizer, err)) return false;
    if (*tokenizer) return chat_template_choose(arena, options, *tokenizer, err);
    return !options_has(options, "chat-template") ||
           user_error(err, "--chat-template makes text, but the model has no tokenizer.\nPass --tokenizer-model.");
}

int32_t tokenizer_size(const Tokenizer *tokenizer) {
    return tokenizer->size;
}

int32_t tokenizer_end_token(const Tokenizer *tokenizer) {
    return tokenizer->end_token;
}

int32_t tokenizer_pad_token(const Tokenizer *tokenizer) {
    return tokenizer->pad_token;
}

uint64_t tokenizer_fingerprint(const Tokenizer *tokenizer) {
    return random_bits(tokenizer->fingerprint, (uint64_t)tokenizer->end_token);
}

bool tokenizer_encode(const Tokenizer *tokenizer, Arena *arena, Bytes text, bool add_special, TokenList *ids,
                      Error *err) {
    return tokenizer->encode(tokenizer, arena, text.size > 0 ? text : (Bytes){""}, add_special, ids, err);
}

bool tokenizer_save(const Tokenizer *tokenizer, const char *directory, Error *err) {
    return !tokenizer->save || (directory_create(directory, err) && tokenizer->save(tokenizer, directory, err) &&
                                chat_template_save(tokenizer, directory, err));
}

Bytes tokenizer_token_bytes(const Tokenizer *tokenizer, int32_t id) {
    const bool known = id >= 0 && id < tokenizer->size && tokenizer->token_bytes[id].data;
    return known ? tokenizer->token_bytes[id] : (Bytes){""};
}

void tokens_grow(Arena *arena, TokenList *ids, int64_t capacity) {
    ids->capacity = max_i64(capacity, 2 * ids->capacity);
    int32_t *larger = ARENA_ARRAY(arena, int32_t, ids->capacity);
    if (ids->items) memcpy(larger, ids->items, (size_t)ids->count * sizeof *larger);
    ids->items = larger;
}

/* The bytes held back, then those of the tokens. */
static Bytes join_tokens(const Tokenizer *tokenizer, Arena *arena, const TextDecoder *decoder, const int32_t *ids,
                         int64_t count) {
    size_t size = (size_t)decoder->pending_count;
    for (int64_t i = 0; i < count; i++) size += tokenizer_token_bytes(tokenizer, ids[i]).size;
    char *joined = arena_alloc(arena, size);
    char *end = mempcpy(joined, decoder->pending, (size_t)decoder->pending_count);
    for (int64_t i = 0; i < count; i++) {
        const Bytes token = tokenizer_token_bytes(tokenizer, ids[i]);
        end = mempcpy(end, token.data, token.size);
    }
    return (Bytes){joined, size};
}

Bytes tokenizer_decode(const Tokenizer *tokenizer, Arena *arena, TextDecoder *decoder, const int32_t *ids,
                       int64_t count, bool last) {
    enum { REPLACEMENT_CHARACTER = 0xfffd, REPLACEMENT_BYTES = 3 };
    const Bytes raw = join_tokens(tokenizer, arena, decoder, ids, count);
    char *text = arena_alloc(arena, REPLACEMENT_BYTES * raw.size + 1);
    char *end = text;
    decoder->pending_count = 0;
    for (size_t at = 0; at < raw.size;) {
        const Utf8Step step = utf8_step(raw.data + at, raw.size - at);
        if (step.valid) {
            end = mempcpy(end, raw.data + at, (size_t)step.length);
        } else if (step.unfinished && !last) {
            memcpy(decoder->pending, raw.data + at, (size_t)step.length);
            decoder->pending_count = step.length;
        } else {
            end += utf8_write(end, REPLACEMENT_CHARACTER);
        }
        at += (size_t)step.length;
    }
    return (Bytes){text, (size_t)(end - text)};
}
