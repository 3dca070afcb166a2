/* What the files of this folder know about a Tokenizer. */
#pragma once

#include "text/tokenizer.h"

enum { MAX_VOCABULARY = 1 << 24 };

typedef struct Pipeline Pipeline;
typedef struct ChatTemplate ChatTemplate;

struct Tokenizer {
    int32_t size, end_token, pad_token;
    bool pad_is_shared;       /* the pad token has another special use */
    uint64_t fingerprint;     /* of all but the end token */
    const Bytes *token_bytes; /* [size] */
    bool (*encode)(const Tokenizer *tokenizer, Arena *arena, Bytes text, bool add_special, TokenList *ids, Error *err);
    bool (*save)(const Tokenizer *tokenizer, const char *directory, Error *err); /* NULL: it has no files */
    const Pipeline *pipeline;                                                    /* of all but the built-in ones */
    const Pipeline *chat_pipeline; /* optional: for a template's text, if that is read differently */
    Bytes *files;                  /* that it was loaded from */
    Json *named_templates;         /* optional: those beside its files; see named_templates.h */
    const ChatTemplate *chat;      /* optional */
};

/* One of the files that it is saved as; no data if it has none of that name. */
Bytes tokenizer_file(const Tokenizer *tokenizer, const char *name);
void tokenizer_keep_file(Arena *arena, Tokenizer *tokenizer, const char *name, Bytes content);

/* Each lives as long as `arena`. The first takes a tokenizer.json and a tokenizer_config.json that names an eos_token.
 * A SentencePiece model is its file or a directory with a tokenizer.model. */
Tokenizer *tokenizer_of_text(Arena *arena, const char *name, Bytes text, Bytes config, Error *err);
Tokenizer *tokenizer_sentencepiece(Arena *arena, const char *path, Error *err);
Tokenizer *tokenizer_tiktoken(Arena *arena, const char *path, const Options *options, Error *err);
Tokenizer *tokenizer_gpt2(Arena *arena, const char *vocabulary_path, const char *merges_path, StringList extra,
                          Error *err);

/* Whether its tokenizer_config.json asks for a tokenizer.model to be read as it is, as a saved one does. */
bool directory_has_sentencepiece(Arena *arena, const char *directory);

bool encode_by_pipeline(const Tokenizer *tokenizer, Arena *arena, Bytes text, bool add_special, TokenList *ids,
                        Error *err);

/* The tokenizer.json that the bytes tokenizer saves. */
Bytes bytes_tokenizer_file(Arena *arena);

void tokens_grow(Arena *arena, TokenList *ids, int64_t capacity);

/* Makes room for `count` more ids, and returns where they go. */
static inline int32_t *tokens_reserve(Arena *arena, TokenList *ids, int64_t count) {
    if (!ids->items || ids->count + count > ids->capacity) tokens_grow(arena, ids, ids->count + count);
    return ids->items + ids->count;
}
