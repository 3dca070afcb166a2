/* --mock-data: documents of random length and random tokens, computed when they are read. */
#include <string.h>

#include "base/random.h"
#include "data/corpus.h"

enum { MOCK_DOCUMENTS = 100000 };

typedef struct MockCorpus {
    Corpus corpus;
    uint64_t length_key, token_key;
    int64_t longest, vocabulary;
    int32_t end_token; /* -1: none */
} MockCorpus;

static int64_t mock_length(const Corpus *corpus, int64_t document) {
    const MockCorpus *self = (const MockCorpus *)corpus;
    const uint64_t choices = (uint64_t)max_i64(1, self->longest - 1); /* a lone token would have nothing to learn */
    return self->longest - (int64_t)(random_bits(self->length_key, (uint64_t)document) % choices);
}

static bool mock_read(const Corpus *corpus, int64_t document, int64_t offset, const Record *part, Error *err) {
    const MockCorpus *self = (const MockCorpus *)corpus;
    const uint64_t key = random_bits(self->token_key, (uint64_t)document);
    const int64_t last = mock_length(corpus, document) - 1;
    for (int64_t i = 0; i < part->length; i++) {
        const int32_t id = (int32_t)(random_bits(key, (uint64_t)(offset + i)) % (uint64_t)self->vocabulary);
        part->ids[i] = offset + i == last && self->end_token >= 0 ? self->end_token : id;
    }
    if (part->loss_mask) memset(part->loss_mask, 1, (size_t)part->length);
    return true;
}

static const char *mock_place(const Corpus *corpus, Arena *arena, int64_t document) {
    return arena_printf(arena, "%s, document %lld", corpus->name, (long long)document);
}

const Corpus *corpus_mock(Arena *arena, Vocabulary vocabulary, int64_t longest, uint64_t seed) {
    MockCorpus *self = ARENA_NEW(arena, MockCorpus);
    self->length_key = random_key(seed, "mock lengths");
    self->token_key = random_key(seed, "mock tokens");
    self->longest = longest;
    self->vocabulary = vocabulary.size;
    const int32_t end = vocabulary.tokenizer ? tokenizer_end_token(vocabulary.tokenizer) : -1;
    self->end_token = end < vocabulary.size ? end : -1;
    self->corpus = (Corpus){.name = "--mock-data",
                            .documents = MOCK_DOCUMENTS,
                            .fingerprint = random_bits(self->token_key, (uint64_t)vocabulary.size),
                            .length = mock_length,
                            .read = mock_read,
                            .place = mock_place};
    for (int64_t d = 0; d < MOCK_DOCUMENTS; d++) self->corpus.tokens += mock_length(&self->corpus, d);
    return &self->corpus;
}
