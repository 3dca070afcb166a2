/* A .bin and its .idx as a corpus. As in Megatron, what training calls a document is one of its sequences. */
#include <string.h>
#include <xxhash.h>

#include "data/corpus.h"
#include "formats/indexed.h"

enum { BLOCK_TOKENS = 4096, SURVEY_ALL_TOKENS = 1 << 28, SURVEYED_SEQUENCES = 4096 };

typedef struct IndexedCorpus {
    Corpus corpus;
    Indexed indexed;
    int64_t vocabulary;
} IndexedCorpus;

static int64_t sequence_length(const Corpus *corpus, int64_t sequence) {
    return indexed_length(&((const IndexedCorpus *)corpus)->indexed, sequence);
}

static bool read_sequence(const Corpus *corpus, int64_t sequence, int64_t offset, const Record *part, Error *err) {
    const IndexedCorpus *self = (const IndexedCorpus *)corpus;
    const TokenType type = self->indexed.type;
    const char *stored = indexed_tokens(&self->indexed, sequence) + offset * token_type_size(type);
    if (part->loss_mask) memset(part->loss_mask, 1, (size_t)part->length);
    return tokens_read(part->ids, stored, type, part->length, self->vocabulary, err) ||
           error_context(err, "%s.bin, sequence %lld", corpus->name, (long long)sequence);
}

static const char *sequence_place(const Corpus *corpus, Arena *arena, int64_t sequence) {
    return arena_printf(arena, "%s.bin, sequence %lld", corpus->name, (long long)sequence);
}

/* Takes the fingerprint, and finds the wrong tokenizer before training starts. Reading a large file would delay every
 * start, so of that only the starts of evenly spaced sequences are read; the rest is checked as it is used. */
static bool survey(IndexedCorpus *self, Error *err) {
    Corpus *corpus = &self->corpus;
    const bool all = corpus->tokens <= SURVEY_ALL_TOKENS;
    const int64_t stride = all ? 1 : ceil_div(corpus->documents, SURVEYED_SEQUENCES);
    corpus->fingerprint = XXH3_64bits(self->indexed.lengths.data, self->indexed.lengths.size);
    int32_t ids[BLOCK_TOKENS];
    for (int64_t sequence = 0; sequence < corpus->documents; sequence += stride) {
        const int64_t length = min_i64(sequence_length(corpus, sequence), all ? INT32_MAX : BLOCK_TOKENS);
        for (int64_t offset = 0; offset < length; offset += BLOCK_TOKENS) {
            const Record block = {.ids = ids, .length = min_i64(BLOCK_TOKENS, length - offset)};
            if (!read_sequence(corpus, sequence, offset, &block, err)) return false;
            corpus->fingerprint = XXH3_64bits_withSeed(ids, (size_t)block.length * sizeof *ids, corpus->fingerprint);
        }
    }
    return true;
}

const Corpus *corpus_indexed(Arena *arena, const char *prefix, int64_t vocabulary, Error *err) {
    IndexedCorpus *self = ARENA_NEW(arena, IndexedCorpus);
    if (!indexed_open(arena, prefix, &self->indexed, err)) return NULL;
    self->vocabulary = vocabulary;
    self->corpus = (Corpus){.name = prefix,
                            .documents = self->indexed.sequences,
                            .tokens = self->indexed.tokens,
                            .length = sequence_length,
                            .read = read_sequence,
                            .place = sequence_place};
    return survey(self, err) ? &self->corpus : NULL;
}
