/* Reads the records of --data-path one by one, in order, holding little in memory. */
#pragma once

#include "data/routes.h"
#include "data/row.h"
#include "text/tokenizer.h"

/* What the model can take. An id outside the vocabulary is refused with its place. */
typedef struct Vocabulary {
    const Tokenizer *tokenizer; /* NULL: only ids are accepted */
    int64_t size;
    RouteShape routes;
} Vocabulary;

typedef struct RecordReader RecordReader;

/* With `prompts`, a record is something to continue: {"prompt": ...} needs no completion, a completion is left out,
 * and no end token is added. Lives as long as `arena`. */
RecordReader *records_open(Arena *arena, const Options *options, Vocabulary vocabulary, bool prompts, Error *err);

/* Sets `*record`, which is valid until the next call, or NULL at the end. */
bool records_next(RecordReader *reader, const Record **record, Error *err);
