#include "kernels/borders.h"

size_t borders_bytes(int64_t tokens) {
    return sizeof(BorderCounts) + (size_t)tokens * (sizeof(int32_t) + sizeof(Document) + sizeof(Chunk));
}

Borders borders_view(const void *block, int64_t tokens, int64_t longest) {
    Borders borders = {.tokens = tokens, .longest = longest, .counts = block};
    borders.document_of = (const int32_t *)(borders.counts + 1);
    borders.documents = (const Document *)(borders.document_of + tokens);
    borders.chunks = (const Chunk *)(borders.documents + tokens);
    return borders;
}

void borders_fill(void *block, int64_t tokens, const int32_t *starts, int32_t count, const int32_t *past,
                  const int32_t *slots) {
    REQUIRE(starts[0] == 0 && starts[count] == tokens);
    const Borders view = borders_view(block, tokens, tokens);
    int32_t *document_of = (int32_t *)view.document_of;
    Document *documents = (Document *)view.documents;
    Chunk *chunks = (Chunk *)view.chunks;

    int32_t chunk_count = 0;
    for (int32_t d = 0; d < count; d++) {
        const int32_t start = starts[d], length = starts[d + 1] - start;
        REQUIRE(length > 0);
        documents[d] = (Document){start, length, past ? past[d] : 0, slots ? slots[d] : -1, chunk_count};
        for (int32_t t = 0; t < length; t++) document_of[start + t] = d;
        for (int32_t offset = 0; offset < length; offset += CHUNK_TOKENS) {
            chunks[chunk_count++] = (Chunk){start + offset, (int32_t)min_i64(CHUNK_TOKENS, length - offset), offset, d};
        }
    }
    *(BorderCounts *)block = (BorderCounts){.documents = count, .chunks = chunk_count};
}
