/* Byte-pair encoding of one word, as the BPE model of the tokenizers package does it. */
#pragma once

#include "text/buffer.h"
#include "text/tokenizer.h"

typedef struct VocabularyEntry {
    Bytes spelling;
    int32_t id;
} VocabularyEntry;

typedef struct Merge {
    int32_t left, right;
    uint32_t rank; /* from 1, lowest first; 0: the slot is free */
    int32_t result;
} Merge;

typedef struct Bpe {
    VocabularyEntry *vocabulary; /* [token_count], in the file's order */
    int32_t token_count;
    int32_t *places; /* in `vocabulary`, from 1. This and `merges` are hash tables of a power of two slots. */
    Merge *merges;
    size_t place_slots, merge_slots;
    bool byte_level;                     /* words are spelled as in byte_level.h */
    bool ignore_merges;                  /* a word that is in the vocabulary is one token */
    bool fuse_unknown;                   /* a run of unknown characters is one token */
    int32_t unknown;                     /* -1: unknown characters are dropped */
    int32_t byte_ids[UINT8_MAX + 1];     /* of each byte's byte-level spelling, or -1 */
    int32_t fallback_ids[UINT8_MAX + 1]; /* of <0x00> to <0xFF>, which spell unknown characters, or -1 */
    uint64_t fingerprint;
} Bpe;

/* A tokenizer.json, with the two large members of its "model" left as text. */
typedef struct TokenizerFile {
    const Json *json;
    Bytes vocabulary, merges;
} TokenizerFile;

bool bpe_read(Arena *arena, const TokenizerFile *file, bool byte_level, Bpe *bpe, Error *err);

/* The steps of making a Bpe, which starts zeroed. Adding is false for a spelling that is there already. */
bool bpe_read_vocabulary(Arena *arena, Bytes json, Bpe *bpe, Error *err);
void bpe_reserve_tokens(Arena *arena, Bpe *bpe, size_t count);
bool bpe_add_token(Bpe *bpe, VocabularyEntry entry);
void bpe_reserve_merges(Arena *arena, Bpe *bpe, size_t count);

/* Every two tokens that spell a third, in the order of the third, without ranks. */
typedef LIST(Merge) Merges;
Merges bpe_possible_merges(Arena *arena, const Bpe *bpe);

/* The slot that holds this key, or the free one where it would go. */
int32_t *bpe_place(const Bpe *bpe, Bytes spelling);
Merge *bpe_merge(const Bpe *bpe, int32_t left, int32_t right);

/* -1 if the vocabulary lacks it. */
int32_t bpe_id(const Bpe *bpe, Bytes spelling);

/* What one thread needs for encoding. Starts zeroed but for the cache. */
typedef struct WordCache WordCache;
typedef struct BpeScratch {
    WordCache *cache;
    Buffer spelling, symbols, queue;
} BpeScratch;

WordCache *word_cache_new(Arena *arena);

enum { MAX_WORD_BYTES = 1 << 29 };

/* Fetches the cache's line for a word that will soon be encoded. */
void bpe_prefetch(const BpeScratch *scratch, Bytes word);

/* Appends the ids of `word`, which is not empty. */
void bpe_encode(const Bpe *bpe, BpeScratch *scratch, Bytes word, Arena *arena, TokenList *ids);
