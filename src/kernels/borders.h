/* Where the documents of a packed batch lie. The tables are data in the device's memory, so that one plan and one
 * recorded program serve every batch: the host knows capacities, and only kernels read counts. */
#pragma once

#include "base/common.h"

C_LINKAGE_BEGIN

enum { CHUNK_TOKENS = 64 };

/* The part of one document that is in the batch. Documents are not empty, are in order, and cover every token. */
typedef struct Document {
    int32_t start, length;
    int32_t past;        /* its tokens that came before this batch; if above 0, state is read from `slot` */
    int32_t slot;        /* its place in the states and caches; -1: it has none */
    int32_t first_chunk; /* it has ceil(length / CHUNK_TOKENS) */
} Document;

/* Documents are cut into chunks from their own start, so no chunk crosses a border and only the last is short.
 * A chunk with offset > 0 is the only such chunk to have its value of start / CHUNK_TOKENS. Keeping its entering
 * state at that index bounds the saved states by tokens / CHUNK_TOKENS, however many documents there are. */
typedef struct Chunk {
    int32_t start, length;
    int32_t offset; /* start minus its document's start */
    int32_t document;
} Chunk;

typedef struct BorderCounts {
    int32_t documents, chunks; /* each at most `tokens` */
} BorderCounts;

typedef struct Borders {
    int64_t tokens;
    int64_t longest; /* no document of any batch has more tokens in it; 1 is a decoding step */
    const BorderCounts *counts;
    const int32_t *document_of; /* [tokens] */
    const Document *documents;
    const Chunk *chunks;
} Borders;

/* The tables are one block of memory, which is filled on the host and copied to the device. */
size_t borders_bytes(int64_t tokens);
Borders borders_view(const void *block, int64_t tokens, int64_t longest);

/* `starts` has count + 1 increasing entries, from 0 to `tokens`. `past` (else 0) and `slots` (else -1) may be NULL. */
void borders_fill(void *block, int64_t tokens, const int32_t *starts, int32_t count, const int32_t *past,
                  const int32_t *slots);

C_LINKAGE_END
