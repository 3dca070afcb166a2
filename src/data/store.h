/* The file that holds tokenised text, which training maps into memory:
 *     header | tokens, of 1, 2 or 4 bytes | a byte a token, 1 if it is not learnt (only with masks) | documents
 * and then, only with routes:
 *     the entries of a token, in 8 bytes | each token's entries, in 2 bytes: an expert plus 1, or 0 for no route
 * Documents start at a multiple of 8 bytes. Numbers are little-endian. Version 1 is the same, but never has routes. */
#pragma once

#include "data/corpus.h"
#include "data/fragments.h"

/* Raise it when the layout changes, or the tokens that some file gives. That retires every cached store; revised_key
 * in corpus_tokenised.c retires only those of some files. */
enum { STORE_VERSION = 2 };

/* Tokenises `paths` into the empty `file`. Its temporary files go to `directory`, as for scratch_open. */
bool store_write(FILE *file, const char *directory, StringList paths, const Encoding *encoding, Error *err);

/* NULL unless `bytes` is a whole store for this vocabulary, made of as many files. `bytes` must outlive the result. */
const Corpus *store_open(Arena *arena, Bytes bytes, StringList paths, Vocabulary vocabulary);
