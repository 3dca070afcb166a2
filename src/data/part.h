/* The training, validation or test rows: a blend of spans, each cut into samples or packed. */
#pragma once

#include "data/blend.h"
#include "data/packing.h"
#include "data/samples.h"

/* How spans become rows. */
typedef struct RowShape {
    const Options *options;
    int32_t seq_length;
    uint32_t seed;
    bool sft;
    LongDocuments long_documents;
    bool by_document; /* a pretraining row has a segment for each document in it */
    double surplus;   /* the share of rows that a weighted source prepares beyond its due */
} RowShape;

typedef struct PartSource {
    Span span;
    double weight;
    int64_t epoch_rows;
    Packing *packing; /* with --sft */
    Samples *samples; /* else, once ordered */
} PartSource;

/* Starts zeroed but for its first three fields. */
typedef struct Part {
    const RowShape *shape;
    bool weighted;
    bool stretches; /* its one source is repeated to fill a row, however short it is */
    LIST(PartSource) sources;
    int64_t epoch_rows, epoch_tokens;
    int64_t rows; /* that have been ordered */
    Blend *blend; /* NULL with one source */
} Part;

/* A span that can give no row is left out. `weight` counts only if the part is weighted. */
bool part_add(Arena *arena, Part *part, const Span *span, double weight, Error *err);

/* The most rows that can be ordered. As in Megatron, pretraining on several sources without weights never repeats. */
int64_t part_row_limit(const Part *part);

/* The order is the one that Megatron makes when it is asked for `asked` rows, if that has `rows` to give. */
bool part_order(Arena *arena, Part *part, int64_t asked, int64_t rows, Error *err);
bool part_row(Part *part, int64_t index, Row *row, Error *err);
