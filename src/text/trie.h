/* Finds the tokens of a set in a text, by their spellings. */
#pragma once

#include "base/bytes.h"

typedef struct AddedToken {
    Bytes content;
    int32_t id;
    bool single_word, strips_left, strips_right, special;
} AddedToken;

typedef struct AddedTrie {
    struct TrieNode *roots[UINT8_MAX + 1]; /* by first byte; NULL where no token starts so */
} AddedTrie;

/* The result points into `tokens`, none of which is empty. */
const AddedTrie *added_trie_new(Arena *arena, const AddedToken *tokens, int64_t count);

/* The tokens that a text, which is not empty, starts with: the longest, or all from the shortest on. NULL: no more. */
const AddedToken *added_trie_longest(const AddedTrie *trie, Bytes text);

typedef struct TrieWalk {
    const struct TrieNode *node;
    Bytes rest;
} TrieWalk;
TrieWalk trie_walk(const AddedTrie *trie, Bytes text);
const AddedToken *trie_walk_next(TrieWalk *walk);
