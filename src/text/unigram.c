#include "text/unigram.h"

#include <math.h>

#include "text/utf8.h"

/* Sums are floats, brought back to 0 when they pass this, as in the sentencepiece library: rounding decides ties. */
static const float largest_sum = 1e5F;

/* The best way to reach a byte. */
typedef struct Path {
    float score;
    int32_t id;     /* of its last piece; -1: an unknown character */
    int32_t length; /* of that piece; 0: there is no way yet */
} Path;

static void offer(Path *path, float score, int32_t id, size_t length) {
    if (path->length == 0 || score > path->score) *path = (Path){score, id, (int32_t)length};
}

static void find_paths(const Unigram *unigram, Bytes text, Path *paths) {
    size_t furthest = 0;
    for (size_t at = 0; at < text.size; at += (size_t)utf8_length(text.data[at])) {
        const float reached = paths[at].score;
        for (size_t i = at; fabsf(reached) > largest_sum && i <= furthest; i++) paths[i].score -= reached;
        const size_t character = (size_t)utf8_length(text.data[at]);
        bool known = false;
        size_t longest = character;
        TrieWalk walk = trie_walk(unigram->pieces, bytes_between(text, at, text.size));
        for (const AddedToken *piece; (piece = trie_walk_next(&walk));) {
            longest = piece->content.size;
            offer(&paths[at + longest], unigram->scores[piece->id] + paths[at].score, piece->id, longest);
            known |= longest == character;
        }
        if (!known) offer(&paths[at + character], unigram->unknown_score + paths[at].score, -1, character);
        if (at + longest > furthest) furthest = at + longest;
    }
}

void unigram_encode(const Unigram *unigram, const Bpe *bpe, Buffer *scratch, Bytes text, Arena *arena, TokenList *ids) {
    const size_t bytes = (text.size + 1) * sizeof(Path);
    Path *paths = memset(buffer_reserve(scratch, bytes), 0, bytes);
    find_paths(unigram, text, paths);

    const int64_t first = ids->count;
    for (size_t end = text.size; end > 0; end -= (size_t)paths[end].length) { /* from the last piece to the first */
        if (paths[end].id >= 0) {
            LIST_PUSH(arena, *ids, paths[end].id);
        } else if (bpe->fallback_ids[0] >= 0) {
            for (int32_t i = 1; i <= paths[end].length; i++)
                LIST_PUSH(arena, *ids, bpe->fallback_ids[(uint8_t)text.data[end - (size_t)i]]);
        } else if (ids->count == first || ids->items[ids->count - 1] != bpe->unknown) {
            LIST_PUSH(arena, *ids, bpe->unknown);
        }
    }
    for (int64_t low = first, high = ids->count - 1; low < high; low++, high--) {
        const int32_t id = ids->items[low];
        ids->items[low] = ids->items[high];
        ids->items[high] = id;
    }
}
