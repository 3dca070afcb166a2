/* What SentencePiece does to a text before it cuts it. */
#pragma once

#include "text/buffer.h"
#include "text/trie.h"

/* The character that stands for a space in SentencePiece's vocabularies. */
#define SPACE_MARK "\u2581"

typedef struct SpmNormalizer {
    Bytes trie, replacements; /* the character map: a double array that leads to offsets of strings */
    const AddedTrie *kept;    /* optional: pieces that the map leaves alone */
    bool adds_space;          /* at the start ... */
    bool space_follows;       /* ... or else at the end */
    bool squeezes_spaces;     /* a run of spaces becomes one, and none stays at either end */
    bool marks_spaces;        /* a space becomes U+2581 */
} SpmNormalizer;

/* False if `map`, a model's precompiled_charsmap, is damaged. It may be empty. */
bool spm_normalizer_set_map(SpmNormalizer *normalizer, Bytes map);

/* `text` is valid UTF-8, and so is the result, which is in `buffer`. */
Bytes spm_normalize(const SpmNormalizer *normalizer, Bytes text, Buffer *buffer);
