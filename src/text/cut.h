/* The steps of a tokenizer that cut a text into pieces: added tokens, and patterns. */
#pragma once

#include "text/regex.h"
#include "text/trie.h"

/* What becomes of a pattern's matches. */
typedef enum SplitBehavior {
    SPLIT_ISOLATED,
    SPLIT_REMOVED,
    SPLIT_MERGED_WITH_PREVIOUS,
    SPLIT_MERGED_WITH_NEXT,
    SPLIT_CONTIGUOUS,
} SplitBehavior;

/* Has either `added` or `regex`. */
typedef struct Cutter {
    const AddedTrie *added;
    const Regex *regex;
    SplitBehavior behavior;
    bool invert; /* what lies between the matches counts as the matches */
} Cutter;

/* One text being cut. Threads may share it. */
typedef struct Cutting {
    const Cutter *cutter;
    Bytes text;
    Bytes searched; /* the text, or its symbols */
} Cutting;

/* All the state there is between two pieces: equal cursors are followed by equal pieces. Starts zeroed. */
typedef struct Cursor {
    size_t done;   /* in `text`: the end of the last piece */
    size_t search; /* in `searched` */
} Cursor;

/* Text for the later steps, which may be empty, then an added token or -1. */
typedef struct Piece {
    Bytes text;
    int32_t token;
} Piece;

Cutting cutting_start(const Cutter *cutter, Bytes text, Buffer *buffer);

/* Takes the next piece; there is one while `cursor->search` is inside `searched`. False if the search gave up. */
bool cutting_next(const Cutting *cutting, Matcher *matcher, Cursor *cursor, Piece *piece);

/* A cursor about `distance` after `cursor`, as if a piece ended there. */
Cursor cutting_skip(const Cutting *cutting, Cursor cursor, size_t distance);
