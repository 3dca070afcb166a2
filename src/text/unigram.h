/* SentencePiece's unigram model: of all ways to cut a text into pieces, the one whose scores have the largest sum. */
#pragma once

#include "text/bpe.h"
#include "text/trie.h"

typedef struct Unigram {
    const AddedTrie *pieces;
    const float *scores; /* by id */
    float unknown_score; /* of a character that is no piece */
} Unigram;

/* Appends the ids of `text`, which is not empty. `bpe` says what stands for an unknown character. */
void unigram_encode(const Unigram *unigram, const Bpe *bpe, Buffer *scratch, Bytes text, Arena *arena, TokenList *ids);
