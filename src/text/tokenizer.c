/* What all kinds of tokenizer share. */
#include <string.h>

#include "base/random.h"
#include "text/chat_template.h"
#include "text/pipeline.h"
#include "text/utf8.h"

int32_t tokenizer_size(const Tokenizer *tokenizer) {
    return tokenizer->size;
}

int32_t tokenizer_end_token(const Tokenizer *tokenizer) {
    return tokenizer->end_token;
}

int32_t tokenizer_pad_token(const Tokenizer *tokenizer) {
    return tokenizer->pad_is_shared ? -1 : tokenizer->pad_token;
}

uint64_t tokenizer_fingerprint(const Tokenizer *tokenizer) {
    return random_bits(tokenizer->fingerprint, (uint64_t)tokenizer->end_token);
}

bool tokenizer_encode(const Tokenizer *tokenizer, Arena *arena, Bytes text, bool add_special, TokenList *ids,
                      Error *err) {
    return tokenizer->encode(tokenizer, arena, text.size > 0 ? text : (Bytes){""}, add_special, ids, err);
}

bool encode_by_pipeline(const Tokenizer *tokenizer, Arena *arena, Bytes text, bool add_special, TokenList *ids,
                        Error *err) {
    return pipeline_encode(tokenizer->pipeline, arena, text, add_special, ids, err);
}

bool tokenizer_save(const Tokenizer *tokenizer, const char *directory, Error *err) {
    return !tokenizer->save || (directory_create(directory, err) && tokenizer->save(tokenizer, directory, err) &&
                                chat_template_save(tokenizer, directory, err));
}

bool tokenizer_is_special(const Tokenizer *tokenizer, int32_t id) {
    const Pipeline *pipeline = tokenizer->pipeline;
    for (int64_t i = 0; pipeline && i < pipeline->added.count; i++) {
        if (pipeline->added.items[i].id == id && pipeline->added.items[i].special) return true;
    }
    return id == tokenizer->end_token;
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
