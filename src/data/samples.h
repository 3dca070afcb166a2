/* Pretraining rows of one span, in Megatron's order. The documents of some epochs are shuffled and joined into one
 * stream; sample j is its tokens j * S to j * S + S, inclusive; and the samples are shuffled in turn. */
#pragma once

#include "data/corpus.h"

typedef struct Samples Samples;

/* The samples in one epoch. */
int64_t samples_in_epoch(const Span *span, int32_t seq_length);

/* Takes as many epochs as `wanted` rows need, and one at least. The span has tokens. The options give the rows' length,
 * the seed, and where the order is cached. */
Samples *samples_new(Arena *arena, const Span *span, const Options *options, int64_t wanted, Error *err);

/* At least `wanted`. */
int64_t samples_count(const Samples *samples);

/* Fills all of the row but its positions, with every label learnt. It is one segment, or with `by_document` one for
 * each document in it. */
bool samples_row(Samples *samples, int64_t index, bool by_document, Row *row, Error *err);
