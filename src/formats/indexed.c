#include "formats/indexed.h"

#include <string.h>
#include <unistd.h>

#include "base/input.h"
#include "base/scratch.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the files are little-endian");

enum { VERSION = 1, BLOCK_TOKENS = 4096, U16_VOCABULARY_LIMIT = 65500 };

static const char magic[9] = "MMIDIDX\0";

/* The start of an .idx. Then come int32 lengths [sequences], int64 byte offsets [sequences] and int64 counts of the
 * sequences before each border between documents [borders]. */
typedef struct __attribute__((packed)) Header {
    char magic[sizeof magic];
    uint64_t version;
    uint8_t type;
    uint64_t sequences, borders;
} Header;

typedef union __attribute__((packed, may_alias)) Unaligned {
    uint8_t u8;
    int8_t i8;
    int16_t i16;
    uint16_t u16;
    int32_t i32;
    int64_t i64;
    float f32;
    double f64;
} Unaligned;

int64_t token_type_size(TokenType type) {
    static const int64_t sizes[] = {[TOKEN_U8] = 1,  [TOKEN_I8] = 1,  [TOKEN_I16] = 2, [TOKEN_U16] = 2,
                                    [TOKEN_I32] = 4, [TOKEN_F32] = 4, [TOKEN_I64] = 8, [TOKEN_F64] = 8};
    return sizes[type];
}

static double token_value(const Unaligned *token, TokenType type) {
    switch (type) {
    case TOKEN_U8: return token->u8;
    case TOKEN_I8: return token->i8;
    case TOKEN_I16: return token->i16;
    case TOKEN_U16: return token->u16;
    case TOKEN_I32: return token->i32;
    case TOKEN_I64: return (double)token->i64;
    case TOKEN_F32: return token->f32;
    default: return token->f64;
    }
}

bool tokens_read(int32_t *ids, const char *stored, TokenType type, int64_t count, int64_t vocabulary, Error *err) {
    const int64_t size = token_type_size(type);
    for (int64_t i = 0; i < count; i++) {
        const double value = token_value((const Unaligned *)(stored + i * size), type);
        if (!(value >= 0 && value < (double)vocabulary && value == (int32_t)value)) {
            return user_error(err,
                              "the token id %.17g is outside the vocabulary of %lld ids.\n"
                              "Name the tokenizer that made this file, with --tokenizer-model or --vocab-size.",
                              value, (long long)vocabulary);
        }
        ids[i] = (int32_t)value;
    }
    return true;
}

void tokens_write(FILE *stream, TokenType type, const int32_t *ids, int64_t count) {
    REQUIRE(type == TOKEN_U8 || type == TOKEN_U16 || type == TOKEN_I32);
    const int64_t size = token_type_size(type);
    char block[BLOCK_TOKENS * sizeof *ids];
    for (int64_t done = 0; done < count; done += BLOCK_TOKENS) {
        const int64_t taken = min_i64(BLOCK_TOKENS, count - done);
        /* Each id overwrites the high bytes, all zero, of the one before. */
        for (int64_t i = 0; i < taken; i++) memcpy(block + i * size, &ids[done + i], sizeof *ids);
        fwrite(block, (size_t)size, (size_t)taken, stream);
    }
}

int64_t indexed_length(const Indexed *indexed, int64_t sequence) {
    return ((const Unaligned *)(indexed->lengths.data + sequence * sizeof(int32_t)))->i32;
}

static int64_t offset_of(const Indexed *indexed, int64_t sequence) {
    return ((const Unaligned *)(indexed->offsets + sequence * sizeof(int64_t)))->i64;
}

const char *indexed_tokens(const Indexed *indexed, int64_t sequence) {
    return indexed->bin.data + offset_of(indexed, sequence);
}

static bool read_index(Bytes idx, Indexed *indexed, Error *err) {
    Header header;
    if (idx.size < sizeof header || memcmp(idx.data, magic, sizeof magic) != 0) {
        return user_error(err, "this is not a Megatron index: it lacks the header that starts with MMIDIDX.");
    }
    memcpy(&header, idx.data, sizeof header);
    if (header.version != VERSION) {
        return user_error(err, "its version is %llu, but only %d is known.", (unsigned long long)header.version,
                          VERSION);
    }
    if (header.type < TOKEN_U8 || header.type > TOKEN_U16) {
        return user_error(err, "its token type is %d, but the types are 1 to 8.", header.type);
    }
    const uint64_t room = idx.size - sizeof header, entry = sizeof(int32_t) + sizeof(int64_t);
    if (header.sequences > room / entry || header.borders > (room - header.sequences * entry) / sizeof(int64_t)) {
        return user_error(err, "its %zu bytes are too few for the %llu sequences that it announces: it is cut short.",
                          idx.size, (unsigned long long)header.sequences);
    }
    indexed->type = header.type;
    indexed->sequences = (int64_t)header.sequences;
    indexed->lengths = (Bytes){idx.data + sizeof header, header.sequences * sizeof(int32_t)};
    indexed->offsets = indexed->lengths.data + indexed->lengths.size;
    return true;
}

static bool count_tokens(Indexed *indexed, Error *err) {
    const int64_t size = token_type_size(indexed->type), bytes = (int64_t)indexed->bin.size;
    for (int64_t i = 0; i < indexed->sequences; i++) {
        const int64_t length = indexed_length(indexed, i), offset = offset_of(indexed, i);
        if (length < 0 || offset < 0 || offset > bytes - length * size) {
            return user_error(err,
                              "sequence %lld has %lld tokens from byte %lld, but the .bin has %lld bytes: it is cut "
                              "short, or belongs to another .idx.",
                              (long long)i, (long long)length, (long long)offset, (long long)bytes);
        }
        indexed->tokens += length;
    }
    return true;
}

bool indexed_open(Arena *arena, const char *prefix, Indexed *indexed, Error *err) {
    *indexed = (Indexed){0};
    Bytes idx;
    if (!input_map(arena, arena_printf(arena, "%s.idx", prefix), &idx, err)) return false;
    if (!input_map(arena, arena_printf(arena, "%s.bin", prefix), &indexed->bin, err)) return false;
    if (read_index(idx, indexed, err) && count_tokens(indexed, err)) return true;
    const Error cause = *err;
    return user_error(err, "%s.idx: %s\nCopy the pair again, or make it anew with braid prepare.", prefix,
                      cause.message);
}

struct IndexedWriter {
    Output *bin, *idx;       /* lengths go straight to the .idx */
    FILE *offsets, *borders; /* the arrays that will follow them */
    Header header;
    int64_t tokens, sequence_start;
};

IndexedWriter *indexed_create(Arena *arena, const char *prefix, int64_t vocabulary, Error *err) {
    IndexedWriter *writer = ARENA_NEW(arena, IndexedWriter);
    const char *directory = path_parent(arena, prefix);
    writer->bin = output_open(arena, arena_printf(arena, "%s.bin", prefix), err);
    if (writer->bin) writer->idx = output_open(arena, arena_printf(arena, "%s.idx", prefix), err);
    if (!writer->idx) return NULL;
    writer->offsets = scratch_open(arena, directory, err);
    if (writer->offsets) writer->borders = scratch_open(arena, directory, err);
    if (!writer->borders) return NULL;

    writer->header = (Header){.version = VERSION, .type = vocabulary < U16_VOCABULARY_LIMIT ? TOKEN_U16 : TOKEN_I32};
    memcpy(writer->header.magic, magic, sizeof magic);
    fwrite(&writer->header, sizeof writer->header, 1, writer->idx->stream);
    indexed_end_document(writer); /* the border before the first */
    return writer;
}

void indexed_add_tokens(IndexedWriter *writer, const int32_t *ids, int64_t count) {
    tokens_write(writer->bin->stream, writer->header.type, ids, count);
    writer->tokens += count;
}

bool indexed_end_sequence(IndexedWriter *writer, Error *err) {
    if (ferror(writer->bin->stream)) return errno_error(err, "write", writer->bin->path);
    const int64_t tokens = writer->tokens - writer->sequence_start;
    if (tokens == 0) return true;
    if (tokens > INT32_MAX) {
        return user_error(err, "this document has %lld tokens, but an .idx allows %d.\nSplit it into several.",
                          (long long)tokens, INT32_MAX);
    }
    const int32_t length = (int32_t)tokens;
    const int64_t offset = writer->sequence_start * token_type_size(writer->header.type);
    fwrite(&length, sizeof length, 1, writer->idx->stream);
    fwrite(&offset, sizeof offset, 1, writer->offsets);
    writer->header.sequences++;
    writer->sequence_start = writer->tokens;
    return true;
}

void indexed_end_document(IndexedWriter *writer) {
    const uint64_t sequences = writer->header.sequences;
    fwrite(&sequences, sizeof sequences, 1, writer->borders);
    writer->header.borders++;
}

bool indexed_commit(IndexedWriter *writer, Error *err) {
    FILE *idx = writer->idx->stream;
    const bool written = scratch_copy(writer->offsets, idx) && scratch_copy(writer->borders, idx) &&
                         fseek(idx, 0, SEEK_SET) == 0 && fwrite(&writer->header, sizeof writer->header, 1, idx) == 1;
    if (!written) return errno_error(err, "write", writer->idx->path);
    /* An older .idx must never be seen beside the new .bin. */
    unlink(writer->idx->path);
    return output_commit(writer->bin, err) && output_commit(writer->idx, err);
}
