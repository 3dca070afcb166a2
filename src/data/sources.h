/* Which corpora the options name for training, validation and the test, and how --split divides them. */
#pragma once

#include "data/corpus.h"

typedef struct Source {
    const Corpus *corpus;
    double weight; /* 0 if its list has no weights */
} Source;

typedef LIST(Source) SourceList;

typedef struct Sources {
    SourceList train, validation, test; /* without lists of their own, the last two are empty */
    bool splittable;                    /* no flag has given a part its own files */
} Sources;

/* Each .bin is a corpus. The other files that share a weight, or have none, make one corpus together. */
bool sources_open(Arena *arena, const Options *options, Vocabulary vocabulary, Sources *sources, Error *err);

/* Of a corpus, training takes the fractions from 0 to `train_end`, and each later part those from there to its end. */
typedef struct Split {
    double train_end, validation_end, test_end;
} Split;

bool split_parse(const char *text, Split *split, Error *err);
