#include "text/trie.h"

typedef struct TrieNode {
    struct TrieNode *child, *sibling;
    const AddedToken *token; /* the one that ends here */
    char byte;
} TrieNode;

const AddedTrie *added_trie_new(Arena *arena, const AddedToken *tokens, int64_t count) {
    AddedTrie *trie = ARENA_NEW(arena, AddedTrie);
    for (int64_t i = 0; i < count; i++) {
        const Bytes content = tokens[i].content;
        TrieNode **link = &trie->roots[(uint8_t)content.data[0]];
        for (size_t at = 0; at < content.size; at++) {
            while (*link && (*link)->byte != content.data[at]) link = &(*link)->sibling;
            if (!*link) *link = ARENA_NEW(arena, TrieNode);
            (*link)->byte = content.data[at];
            if (at + 1 == content.size) (*link)->token = &tokens[i];
            link = &(*link)->child;
        }
    }
    return trie;
}

TrieWalk trie_walk(const AddedTrie *trie, Bytes text) {
    return (TrieWalk){trie->roots[(uint8_t)text.data[0]], text};
}

const AddedToken *trie_walk_next(TrieWalk *walk) {
    while (walk->node && walk->rest.size > 0) {
        const TrieNode *node = walk->node;
        if (node->byte != walk->rest.data[0]) {
            walk->node = node->sibling;
            continue;
        }
        *walk = (TrieWalk){node->child, bytes_between(walk->rest, 1, walk->rest.size)};
        if (node->token) return node->token;
    }
    return NULL;
}

const AddedToken *added_trie_longest(const AddedTrie *trie, Bytes text) {
    const AddedToken *longest = NULL;
    TrieWalk walk = trie_walk(trie, text);
    for (const AddedToken *token; (token = trie_walk_next(&walk));) longest = token;
    return longest;
}
