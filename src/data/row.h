/* What data/ hands to the model: one row of packed documents. */
#pragma once

#include "base/file.h"

/* Collects where a row's documents come from, for a message. */
typedef struct RowSources {
    Arena *arena;
    StringList *places;
} RowSources;

typedef struct Row {
    int32_t length;      /* of each array by position */
    int32_t real_tokens; /* the rest of the row is padding: token 0, not learnt, and a last segment of its own */
    int32_t *input_ids, *labels, *positions;
    uint8_t *loss_mask; /* whether labels[i] is learnt */
    int32_t segments;
    int32_t *starts; /* [segments + 1], increasing from 0 to `length`; no state or attention crosses one */
    int32_t *routes; /* optional: [length, route_width]; see routes.h */
    int64_t route_width;
    const RowSources *sources; /* optional */
} Row;

/* One record of a data file, as tokens. */
typedef struct Record {
    int64_t length;
    int32_t *ids;
    uint8_t *loss_mask; /* whether ids[i] is learnt as a target; NULL: all but the first are */
    const char *place;  /* "file:line", for messages */
    int32_t *routes;    /* optional: [length, the model's route width] */
} Record;

Row *row_new(Arena *arena, int32_t length);

/* Lets a row hold its records' routes, which it otherwise drops. The tokens that it has so far have none. */
void row_keep_routes(Arena *arena, Row *row, int64_t width);

/* Sets the routes of some tokens, if the row keeps any. NULL: they have none. Those of padding are never read. */
void row_copy_routes(Row *row, int64_t start, const int32_t *routes, int64_t tokens);

/* A row is packed by clearing it, adding records while they fit, and padding what is left. A record of n tokens
 * takes n places, of which the last has nothing to learn. */
void row_clear(Row *row);
void row_add(Row *row, const Record *record);
void row_pad(Row *row);

/* A sum of -logprob, and the count of its terms. */
typedef struct Loss {
    double sum;
    int64_t tokens;
} Loss;

/* Depth d of multi-token prediction learns, at place t, what place t + d of the same segment learns; depth 0 is the
 * main loss. Adds the row's learnt places to `loss`, with their `logprobs` unless that is NULL. */
void row_add_loss(const Row *row, int depth, const float *logprobs, Loss *loss);

/* 0 if there are no tokens. */
double loss_mean(Loss loss);
