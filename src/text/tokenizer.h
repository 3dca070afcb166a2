/* Text to token ids and back. */
#pragma once

#include "base/file.h"
#include "options/options.h"

typedef struct Tokenizer Tokenizer;
typedef LIST(int32_t) TokenList;

/* Each lives as long as `arena`. */
Tokenizer *tokenizer_bytes(Arena *arena);                                 /* 256 ids, of which 0 ends a document */
Tokenizer *tokenizer_null(Arena *arena, int32_t size, int32_t end_token); /* text is decimal ids and spaces */
/* `path` is a tokenizer.json or its directory. The files beside it name the special tokens. */
Tokenizer *tokenizer_load(Arena *arena, const char *path, Error *err);

/* The tokenizer that a run uses: the one that the options name (a path or a hub name), else that of `model_directory`
 * (which may be NULL or have none), else bytes. With a model of `vocabulary` ids (0: not known yet), fewer than 256,
 * and no tokenizer, `*tokenizer` is NULL: such a model takes ids only. */
bool tokenizer_choose(Arena *arena, const Options *options, const char *model_directory, int64_t vocabulary,
                      Tokenizer **tokenizer, Error *err);

/* Whether the options name a tokenizer, so that a model's plays no part. */
bool tokenizer_is_named(const Options *options);

int32_t tokenizer_size(const Tokenizer *tokenizer);      /* the largest id plus one, added tokens included */
int32_t tokenizer_end_token(const Tokenizer *tokenizer); /* ends a document; -1 if there is none */
int32_t tokenizer_pad_token(const Tokenizer *tokenizer); /* -1 unless it is a token with no other special use */

/* Whether it is the end token, or an added token that the file marks as special. */
bool tokenizer_is_special(const Tokenizer *tokenizer, int32_t id);

/* Equal for tokenizers that give the same ids. */
uint64_t tokenizer_fingerprint(const Tokenizer *tokenizer);

/* Appends the ids of `text`, and with `add_special` those that the tokenizer puts around a text, such as a BOS.
 * Many threads may encode at once, each into its own arena. Called outside a parallel region, it spreads a long text
 * over the OpenMP threads itself. */
bool tokenizer_encode(const Tokenizer *tokenizer, Arena *arena, Bytes text, bool add_special, TokenList *ids,
                      Error *err);

/* The bytes that a token stands for, which need not be whole characters. Empty for an id that has no token. */
Bytes tokenizer_token_bytes(const Tokenizer *tokenizer, int32_t id);

/* Turns tokens into valid UTF-8 as they come, holding back an unfinished character. Starts zeroed. */
typedef struct TextDecoder {
    char pending[4];
    int pending_count;
} TextDecoder;

/* The text that these ids complete, with a NUL after it. Invalid bytes become U+FFFD, and so does an unfinished
 * character if `last`. */
Bytes tokenizer_decode(const Tokenizer *tokenizer, Arena *arena, TextDecoder *decoder, const int32_t *ids,
                       int64_t count, bool last);

/* Writes the files with which transformers loads this tokenizer: copies of those it came from, chat template
 * included, or for bytes a tokenizer.json that gives the same ids. Nothing for the null tokenizer. */
bool tokenizer_save(const Tokenizer *tokenizer, const char *directory, Error *err);
