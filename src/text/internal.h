/* What the files of this folder know about a Tokenizer. */
#pragma once

#include "text/tokenizer.h"

enum { MAX_VOCABULARY = 1 << 24 };

typedef struct Pipeline Pipeline;
typedef struct ChatTemplate ChatTemplate;

struct Tokenizer {
    int32_t size, end_token, pad_token;
    uint64_t fingerprint;     /* of all but the end token */
    const Bytes *token_bytes; /* [size] */
    bool (*encode)(const Tokenizer *tokenizer, Arena *arena, Bytes text, bool add_special, TokenList *ids, Error *err);
    bool (*save)(const Tokenizer *tokenizer, const char *directory, Error *err); /* NULL: it has no files */
    const Pipeline *pipeline;                                                    /* of a tokenizer.json */
    const Bytes *files;                                                          /* and those that it was loaded from */
    const ChatTemplate *chat;                                                    /* optional */
};

/* One of the files that lay beside its tokenizer.json; no data if there was none. */
Bytes tokenizer_file(const Tokenizer *tokenizer, const char *name);

/* The tokenizer.json that the bytes tokenizer saves. */
Bytes bytes_tokenizer_file(Arena *arena);

void tokens_grow(Arena *arena, TokenList *ids, int64_t capacity);

/* Makes room for `count` more ids, and returns where they go. */
static inline int32_t *tokens_reserve(Arena *arena, TokenList *ids, int64_t count) {
    if (!ids->items || ids->count + count > ids->capacity) tokens_grow(arena, ids, ids->count + count);
    return ids->items + ids->count;
}
