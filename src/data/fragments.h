/* Tokenises files of text and of records in order, a batch at a time on all threads, in bounded memory. */
#pragma once

#include "data/encode.h"

typedef struct FragmentReader FragmentReader;

/* Lives as long as `arena`. */
FragmentReader *fragments_open(Arena *arena, StringList paths, const Encoding *encoding);

/* Sets `*fragment`, which is valid until the next call, or NULL at the end. All that precedes an error comes first. */
bool fragments_next(FragmentReader *reader, const Fragment **fragment, Error *err);

/* "file:line", for messages. */
const char *fragments_place(const FragmentReader *reader, Arena *arena, const Fragment *fragment);
