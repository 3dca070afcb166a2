/* Megatron's indexed datasets. PREFIX.bin holds the token ids of all sequences, end to end; PREFIX.idx says where each
 * sequence lies and which of them form a document. */
#pragma once

#include "base/file.h"

/* The values are those of the file. */
typedef enum TokenType {
    TOKEN_U8 = 1,
    TOKEN_I8 = 2,
    TOKEN_I16 = 3,
    TOKEN_I32 = 4,
    TOKEN_I64 = 5,
    TOKEN_F64 = 6,
    TOKEN_F32 = 7,
    TOKEN_U16 = 8,
} TokenType;

int64_t token_type_size(TokenType type);

/* Converts stored tokens, which need not be aligned. One outside [0, vocabulary) is the user's error. */
bool tokens_read(int32_t *ids, const char *stored, TokenType type, int64_t count, int64_t vocabulary, Error *err);

/* `type` is TOKEN_U8, TOKEN_U16 or TOKEN_I32, and holds every id. The stream's owner checks it for errors. */
void tokens_write(FILE *stream, TokenType type, const int32_t *ids, int64_t count);

typedef struct Indexed {
    TokenType type;
    int64_t sequences, tokens;
    Bytes lengths; /* int32 [sequences], not aligned */
    const char *offsets;
    Bytes bin;
} Indexed;

/* Maps both files for as long as `arena` lives, and checks that every sequence lies inside the .bin. */
bool indexed_open(Arena *arena, const char *prefix, Indexed *indexed, Error *err);

int64_t indexed_length(const Indexed *indexed, int64_t sequence);

/* The stored tokens of a sequence, for tokens_read. */
const char *indexed_tokens(const Indexed *indexed, int64_t sequence);

/* Holds nothing in memory, and leaves no file unless it is committed before `arena` is freed. */
typedef struct IndexedWriter IndexedWriter;

/* Chooses the type of the tokens from the size of the vocabulary, as Megatron does. */
IndexedWriter *indexed_create(Arena *arena, const char *prefix, int64_t vocabulary, Error *err);
void indexed_add_tokens(IndexedWriter *writer, const int32_t *ids, int64_t count);

/* A sequence without tokens is left out; a document without sequences is not. */
bool indexed_end_sequence(IndexedWriter *writer, Error *err);
void indexed_end_document(IndexedWriter *writer);
bool indexed_commit(IndexedWriter *writer, Error *err);
