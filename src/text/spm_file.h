/* What a SentencePiece .model file holds. It is a protocol buffer. */
#pragma once

#include "base/error.h"
#include "text/spm_normalizer.h"

/* The values of these two are the file's. */
typedef enum SpmPieceType {
    SPM_NORMAL = 1,
    SPM_UNKNOWN,
    SPM_CONTROL,      /* such as <s>; no text gives it */
    SPM_USER_DEFINED, /* kept whole wherever the text has it */
    SPM_UNUSED,
    SPM_BYTE,
} SpmPieceType;

typedef enum SpmModelType { SPM_UNIGRAM = 1, SPM_BPE } SpmModelType;

typedef struct SpmPiece {
    Bytes text; /* valid UTF-8, not empty, with a NUL after it */
    float score;
    SpmPieceType type;
} SpmPiece;

typedef struct SpmFile {
    LIST(SpmPiece) pieces; /* by id */
    SpmModelType type;
    bool byte_fallback;
    Bytes start_piece, end_piece, pad_piece;
    SpmNormalizer normalizer; /* but for its `kept` */
} SpmFile;

/* The result points into `bytes`. The message of an error lacks the place. */
bool spm_file_parse(Arena *arena, Bytes bytes, SpmFile *file, Error *err);
