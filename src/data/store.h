/* The file that holds tokenised text, which training maps into memory:
 *     header | tokens, of 1, 2 or 4 bytes | a byte a token, 1 if it is not learnt (only with masks) | documents
 * Documents start at a multiple of 8 bytes. Numbers are little-endian. */
#pragma once

#include "data/corpus.h"
#include "data/fragments.h"

/* Raise it when the layout changes, or the tokens that some file gives. */
enum { STORE_VERSION = 1 };

/* Tokenises `paths` into the empty `file`. Its temporary files go to `directory`, as for scratch_open. */
bool store_write(FILE *file, const char *directory, StringList paths, const Encoding *encoding, Error *err);

/* NULL unless `bytes` is a whole store of this version, made of as many files. `bytes` must outlive the result. */
const Corpus *store_open(Arena *arena, Bytes bytes, StringList paths, int64_t vocabulary);
