/* The one place where a caller's own borders and padding are checked and become a row. */
#pragma once

#include "base/error.h"
#include "data/row.h"

typedef struct GivenBorders {
    int32_t documents;
    const int32_t *lengths; /* [documents + 1]: the running sum of the real lengths */
    const int32_t *slots;   /* optional: the running sum of the places that the documents take, with their padding */
    bool is_cut;            /* among context ranks */
} GivenBorders;

/* Fills a row of `ids`' length. Padding becomes segments of its own, with nothing to learn, whatever ids it held. */
bool row_from_borders(Row *row, const int32_t *ids, const GivenBorders *borders, Error *err);
