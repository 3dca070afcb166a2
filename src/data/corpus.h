/* Documents of tokens, read at random: a .bin and its .idx, tokenised files, or mock data. */
#pragma once

#include "data/records.h"

typedef struct Corpus Corpus;

struct Corpus {
    const char *name; /* for messages */
    int64_t documents, tokens;
    uint64_t fingerprint;
    bool has_masks;      /* some record says which of its tokens are learnt */
    bool has_text_files; /* some document is a whole file */
    int64_t route_width; /* above 0: some record has routes */

    int64_t (*length)(const Corpus *corpus, int64_t document);
    /* Fills `part->length` ids, all inside the vocabulary, from `offset`; and their mask and routes, unless those
     * are NULL. Routes are asked only of a corpus that has some. */
    bool (*read)(const Corpus *corpus, int64_t document, int64_t offset, const Record *part, Error *err);
    const char *(*place)(const Corpus *corpus, Arena *arena, int64_t document);
};

/* Each lives as long as `arena`. */
const Corpus *corpus_indexed(Arena *arena, const char *prefix, int64_t vocabulary, Error *err);
const Corpus *corpus_mock(Arena *arena, Vocabulary vocabulary, int64_t longest, uint64_t seed);

/* Files of text and of records, tokenised as the options say, or found in the cache. */
const Corpus *corpus_tokenised(Arena *arena, StringList paths, const Options *options, Vocabulary vocabulary,
                               Error *err);

/* A stretch of a corpus: what --split gives to one part. */
typedef struct Span {
    const Corpus *corpus;
    int64_t first, documents;
    int64_t skipped, left_out; /* tokens at the start of the first document, and at the end of the last */
    int64_t tokens;
} Span;

/* The span between two fractions of the documents, or of the tokens, rounded to even as Megatron rounds them. */
Span span_by_documents(const Corpus *corpus, double from, double to);
Span span_by_tokens(const Corpus *corpus, double from, double to);

/* As the functions of a corpus, with documents counted from the span's first. */
int64_t span_length(const Span *span, int64_t document);
bool span_read(const Span *span, int64_t document, int64_t offset, const Record *part, Error *err);

/* Adds the document's place to the row's sources, if it keeps them. */
void span_note_source(const Span *span, int64_t document, const Row *row);
