#include "text/bpe.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "base/random.h"
#include "text/byte_level.h"
#include "text/internal.h"
#include "text/utf8.h"

enum { CACHED_WORDS = 1 << 16, CACHED_BYTES = 30, CACHED_IDS = 8 };

/* One cache line. */
typedef struct CachedWord {
    uint8_t size, count;
    char text[CACHED_BYTES];
    int32_t ids[CACHED_IDS];
} CachedWord;

struct WordCache {
    CachedWord words[CACHED_WORDS];
};

/* A word is a linked list of these. One that was merged into its left neighbour has id -1. */
typedef struct Symbol {
    int32_t id, previous, next;
    uint32_t rank; /* of its merge with the next symbol; 0: there is none */
    int32_t result;
} Symbol;

typedef struct Word {
    Symbol *symbols;
    int32_t count;
    uint64_t *queue; /* a binary heap of rank << 32 | position, some of them out of date */
    size_t queued;
} Word;

int32_t *bpe_place(const Bpe *bpe, Bytes spelling) {
    for (size_t slot = XXH3_64bits(spelling.data, spelling.size);; slot++) {
        int32_t *place = &bpe->places[slot & (bpe->place_slots - 1)];
        if (*place == 0 || bytes_equal(bpe->vocabulary[*place - 1].spelling, spelling)) return place;
    }
}

int32_t bpe_id(const Bpe *bpe, Bytes spelling) {
    const int32_t place = *bpe_place(bpe, spelling);
    return place > 0 ? bpe->vocabulary[place - 1].id : -1;
}

static size_t first_merge_slot(const Bpe *bpe, int32_t left, int32_t right) {
    return random_mix((uint64_t)left << 32 | (uint32_t)right) & (bpe->merge_slots - 1);
}

Merge *bpe_merge(const Bpe *bpe, int32_t left, int32_t right) {
    for (size_t slot = first_merge_slot(bpe, left, right);; slot++) {
        Merge *merge = &bpe->merges[slot & (bpe->merge_slots - 1)];
        if (merge->rank == 0 || (merge->left == left && merge->right == right)) return merge;
    }
}

WordCache *word_cache_new(Arena *arena) {
    return ARENA_NEW(arena, WordCache);
}

static Bytes spell(const Bpe *bpe, Bytes text, Buffer *buffer) {
    if (!bpe->byte_level) return text;
    char *spelling = buffer_reserve(buffer, 2 * text.size);
    size_t size = 0;
    for (size_t i = 0; i < text.size; i++) {
        size += (size_t)utf8_write(spelling + size, byte_to_character((uint8_t)text.data[i]));
    }
    return (Bytes){spelling, size};
}

static void add_symbol(Word *word, int32_t id) {
    word->symbols[word->count] = (Symbol){.id = id, .previous = word->count - 1, .next = word->count + 1};
    word->count++;
}

static bool add_fallback(const Bpe *bpe, Word *word, Bytes character) {
    for (size_t i = 0; i < character.size; i++) {
        if (bpe->fallback_ids[(uint8_t)character.data[i]] < 0) return false;
    }
    for (size_t i = 0; i < character.size; i++) add_symbol(word, bpe->fallback_ids[(uint8_t)character.data[i]]);
    return true;
}

static void add_characters(const Bpe *bpe, Word *word, Bytes text, Buffer *spelling) {
    bool unknown_waits = false;
    for (size_t at = 0; at < text.size;) {
        const Bytes unit = {text.data + at, bpe->byte_level ? 1 : (size_t)utf8_length(text.data[at])};
        at += unit.size;
        const int32_t id = bpe->byte_level ? bpe->byte_ids[(uint8_t)unit.data[0]] : bpe_id(bpe, unit);
        if (id < 0 && add_fallback(bpe, word, spell(bpe, unit, spelling))) continue;
        if (unknown_waits && (id >= 0 || !bpe->fuse_unknown)) add_symbol(word, bpe->unknown);
        if (id >= 0) add_symbol(word, id);
        unknown_waits = id < 0 && bpe->unknown >= 0;
    }
    if (unknown_waits) add_symbol(word, bpe->unknown);
}

static void queue_push(Word *word, uint64_t key) {
    size_t at = word->queued++;
    for (; at > 0 && word->queue[(at - 1) / 2] > key; at = (at - 1) / 2) word->queue[at] = word->queue[(at - 1) / 2];
    word->queue[at] = key;
}

static uint64_t queue_pop(Word *word) {
    uint64_t *queue = word->queue;
    const uint64_t lowest = queue[0];
    const uint64_t key = queue[--word->queued];
    size_t at = 0;
    for (size_t child = 1; child < word->queued; child = 2 * at + 1) {
        child += child + 1 < word->queued && queue[child + 1] < queue[child];
        if (key <= queue[child]) break;
        queue[at] = queue[child];
        at = child;
    }
    queue[at] = key;
    return lowest;
}

/* Inlined by force, or gcc finds that a call has no effect and drops it. */
__attribute__((always_inline)) static inline void prefetch_merge(const Bpe *bpe, const Word *word, int32_t position) {
    const Symbol *symbol = &word->symbols[position];
    if (symbol->next == word->count) return;
    __builtin_prefetch(&bpe->merges[first_merge_slot(bpe, symbol->id, word->symbols[symbol->next].id)]);
}

static void offer_merge(const Bpe *bpe, Word *word, int32_t position) {
    Symbol *symbol = &word->symbols[position];
    symbol->rank = 0;
    if (symbol->next == word->count) return;
    const Merge *merge = bpe_merge(bpe, symbol->id, word->symbols[symbol->next].id);
    symbol->rank = merge->rank;
    symbol->result = merge->result;
    if (merge->rank > 0) queue_push(word, (uint64_t)merge->rank << 32 | (uint32_t)position);
}

/* Lowest rank first, and of equal ranks the leftmost. */
static void merge_all(const Bpe *bpe, Word *word) {
    for (int32_t i = 0; i < word->count; i++) prefetch_merge(bpe, word, i);
    for (int32_t i = 0; i < word->count; i++) offer_merge(bpe, word, i);
    while (word->queued > 0) {
        const uint64_t key = queue_pop(word);
        const int32_t position = (int32_t)(key & UINT32_MAX);
        Symbol *symbol = &word->symbols[position];
        if (symbol->rank != key >> 32) continue;
        Symbol *right = &word->symbols[symbol->next];
        symbol->id = symbol->result;
        symbol->next = right->next;
        *right = (Symbol){.id = -1};
        if (symbol->next < word->count) word->symbols[symbol->next].previous = position;
        prefetch_merge(bpe, word, position);
        if (symbol->previous >= 0) offer_merge(bpe, word, symbol->previous);
        offer_merge(bpe, word, position);
    }
}

static void encode_afresh(const Bpe *bpe, BpeScratch *scratch, Bytes text, Arena *arena, TokenList *ids) {
    const int32_t whole = bpe->ignore_merges ? bpe_id(bpe, spell(bpe, text, &scratch->spelling)) : -1;
    if (whole >= 0) {
        LIST_PUSH(arena, *ids, whole);
        return;
    }
    /* A byte gives at most two symbols, and a merge takes one entry from the queue and adds at most two. */
    Word word = {.symbols = buffer_reserve(&scratch->symbols, 2 * text.size * sizeof(Symbol))};
    add_characters(bpe, &word, text, &scratch->spelling);
    word.queue = buffer_reserve(&scratch->queue, 2 * (size_t)word.count * sizeof *word.queue);
    merge_all(bpe, &word);
    for (int32_t i = 0; i < word.count; i = word.symbols[i].next) LIST_PUSH(arena, *ids, word.symbols[i].id);
}

static inline CachedWord *cache_line(const BpeScratch *scratch, Bytes word) {
    return &scratch->cache->words[XXH3_64bits(word.data, word.size) % CACHED_WORDS];
}

void bpe_prefetch(const BpeScratch *scratch, Bytes word) {
    if (word.size <= CACHED_BYTES) __builtin_prefetch(cache_line(scratch, word));
}

void bpe_encode(const Bpe *bpe, BpeScratch *scratch, Bytes word, Arena *arena, TokenList *ids) {
    if (word.size > CACHED_BYTES) {
        encode_afresh(bpe, scratch, word, arena, ids);
        return;
    }
    CachedWord *cached = cache_line(scratch, word);
    if (bytes_equal((Bytes){cached->text, cached->size}, word)) {
        memcpy(tokens_reserve(arena, ids, CACHED_IDS), cached->ids, sizeof cached->ids);
        ids->count += cached->count;
        return;
    }
    const int64_t start = ids->count;
    encode_afresh(bpe, scratch, word, arena, ids);
    if (ids->count - start > CACHED_IDS) return;
    cached->size = (uint8_t)word.size;
    cached->count = (uint8_t)(ids->count - start);
    memcpy(cached->text, word.data, word.size);
    for (int i = 0; i < cached->count; i++) cached->ids[i] = ids->items[start + i];
}
