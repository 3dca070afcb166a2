#include "data/corpus.h"

#include <math.h>

Span span_by_documents(const Corpus *corpus, double from, double to) {
    Span span = {.corpus = corpus, .first = llrint(from * (double)corpus->documents)};
    span.documents = llrint(to * (double)corpus->documents) - span.first;
    for (int64_t d = 0; d < span.documents; d++) span.tokens += corpus->length(corpus, span.first + d);
    return span;
}

Span span_by_tokens(const Corpus *corpus, double from, double to) {
    const int64_t start = llrint(from * (double)corpus->tokens), end = llrint(to * (double)corpus->tokens);
    Span span = {.corpus = corpus, .tokens = end - start};
    if (span.tokens == 0) return span;
    int64_t position = 0;
    while (position + corpus->length(corpus, span.first) <= start) position += corpus->length(corpus, span.first++);
    span.skipped = start - position;
    while (position < end) position += corpus->length(corpus, span.first + span.documents++);
    span.left_out = position - end;
    return span;
}

int64_t span_length(const Span *span, int64_t document) {
    int64_t length = span->corpus->length(span->corpus, span->first + document);
    if (document == 0) length -= span->skipped;
    if (document == span->documents - 1) length -= span->left_out;
    return length;
}

bool span_read(const Span *span, int64_t document, int64_t offset, const Record *part, Error *err) {
    if (document == 0) offset += span->skipped;
    return span->corpus->read(span->corpus, span->first + document, offset, part, err);
}

void span_note_source(const Span *span, int64_t document, const Row *row) {
    const RowSources *sources = row->sources;
    if (!sources) return;
    LIST_PUSH(sources->arena, *sources->places,
              span->corpus->place(span->corpus, sources->arena, span->first + document));
}
