/* Cuts files into pieces that can be tokenised independently: JSON records, and stretches of a text file. */
#pragma once

#include "text/tokenizer.h"

typedef struct Piece {
    Bytes text;
    int64_t file, line; /* the index of its file, and the line on which it starts, from 1 */
    bool is_json;
    /* Of a text file: */
    bool first, last;
    size_t context;         /* `text` starts with this many bytes of the piece before ... */
    int64_t context_tokens; /* ... whose ids are to be dropped */
} Piece;

typedef struct PieceReader PieceReader;

/* Opens each file when it comes to it. `tokenizer` may be NULL, and then a text file is an error. */
PieceReader *pieces_open(Arena *arena, StringList paths, const Tokenizer *tokenizer);

/* The text is copied into `arena`. After the last piece, `piece->text.data` is NULL. */
bool pieces_next(PieceReader *reader, Arena *arena, Piece *piece, Error *err);

/* What a file's name says of it. If that is nothing, its first line decides. */
typedef enum FileKind { KIND_UNKNOWN, KIND_TEXT, KIND_JSON } FileKind;
FileKind file_kind_by_name(const char *path);
