/* Fine-tuning rows of one span: whole documents, packed tightly.
 *
 * Which lengths share a row is planned once, so every pass has as many rows. Each pass then deals the documents of
 * each length out to the places of that length, and shuffles the rows and the documents within them. */
#pragma once

#include "data/corpus.h"

/* What becomes of a document that is longer than a row. */
typedef enum LongDocuments { LONG_ERROR, LONG_CUT, LONG_DROP } LongDocuments;

typedef struct Packing Packing;

Packing *packing_new(Arena *arena, const Span *span, int32_t seq_length, LongDocuments policy, uint64_t seed,
                     Error *err);

/* In one pass. */
int64_t packing_rows(const Packing *packing);
int64_t packing_tokens(const Packing *packing);

/* Any index will do: the passes follow one another without end. */
bool packing_row(Packing *packing, int64_t index, Row *row, Error *err);
