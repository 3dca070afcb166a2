/* The steps of a tokenizer that change a text without cutting it. */
#pragma once

#include "text/spm_normalizer.h"

typedef enum RewriteKind {
    REWRITE_NFC,
    REWRITE_NFKC,
    REWRITE_REPLACE,             /* each `old` becomes `text` */
    REWRITE_PREPEND,             /* `text` goes in front */
    REWRITE_ENSURE_PREFIX,       /* the same, unless it is there */
    REWRITE_ENSURE_FIRST_PREFIX, /* the same, in the piece that starts the whole input only */
    REWRITE_SENTENCEPIECE,       /* by `normalizer` */
} RewriteKind;

typedef struct Rewrite {
    RewriteKind kind;
    Bytes old, text;
    const bool *unstable; /* [CODE_POINTS], for the normal forms */
    const SpmNormalizer *normalizer;
} Rewrite;

Rewrite rewrite_normal_form(Arena *arena, RewriteKind kind);

/* `text` is valid UTF-8, not empty. The result is in `buffer`, or is `text` itself. */
Bytes rewrite_apply(const Rewrite *rewrite, Bytes text, bool starts_input, Buffer *buffer);

/* The same as a copy, for a token's spelling, which starts no input. */
Bytes rewrite_token(Arena *arena, const Rewrite *rewrite, Bytes spelling);

/* A copy with a space for each SPACE_MARK. */
Bytes unmark_spaces(Arena *arena, Bytes spelling);
