#include "data/pieces.h"

#include <ctype.h>
#include <string.h>
#include <strings.h>

#include "base/log.h"
#include "data/json_items.h"
#include "text/utf8.h"

enum { PIECE_BYTES = 1 << 17, CONTEXT_BYTES = 256, SNIFF_BYTES = 4096 };

struct PieceReader {
    StringList paths;
    const Tokenizer *tokenizer;
    bool by_bytes;     /* the tokenizer takes any byte, and joins none */
    Arena *file_arena; /* NULL between files */
    Stream *stream;
    JsonItems *items; /* of a file of records */
    Piece next;       /* all but its text */
    bool warned;
};

static void close_file(void *resource) {
    PieceReader *reader = resource;
    arena_free(reader->file_arena);
    reader->file_arena = NULL;
}

PieceReader *pieces_open(Arena *arena, StringList paths, const Tokenizer *tokenizer) {
    PieceReader *reader = ARENA_NEW(arena, PieceReader);
    *reader = (PieceReader){.paths = paths, .tokenizer = tokenizer, .next.file = -1};
    reader->by_bytes = tokenizer && tokenizer_fingerprint(tokenizer) == tokenizer_fingerprint(tokenizer_bytes(arena));
    arena_defer(arena, close_file, reader);
    return reader;
}

static bool is_space(char c) {
    return c == ' ' || c == '\n' || c == '\t';
}

static size_t skip_spaces(Bytes text, size_t at) {
    while (at < text.size && is_space(text.data[at])) at++;
    return at;
}

/* Whether the name ends in `extension`, or does so but for the mark of a compressor. */
static bool has_extension(const char *path, const char *extension) {
    static const char *const compressors[] = {"", ".gz", ".zst", ".zstd"};
    const size_t length = strlen(path);
    for (size_t i = 0; i < COUNT(compressors); i++) {
        const size_t tail = strlen(extension) + strlen(compressors[i]);
        if (length < tail || !text_ends_with(path, compressors[i])) continue;
        if (strncasecmp(path + length - tail, extension, strlen(extension)) == 0) return true;
    }
    return false;
}

FileKind file_kind_by_name(const char *path) {
    if (has_extension(path, ".jsonl") || has_extension(path, ".json") || has_extension(path, ".ndjson"))
        return KIND_JSON;
    return has_extension(path, ".txt") ? KIND_TEXT : KIND_UNKNOWN;
}

/* A file that starts with {" or [{" is taken for JSON. */
static bool looks_like_json(Bytes start) {
    size_t at = skip_spaces(start, 0);
    const bool is_array = at < start.size && start.data[at] == '[';
    if (is_array) at = skip_spaces(start, at + 1);
    if (at == start.size || start.data[at++] != '{') return false;
    while (at < start.size && (is_array ? is_space(start.data[at]) : start.data[at] == ' ')) at++;
    return at < start.size && start.data[at] == '"';
}

static bool start_file(PieceReader *reader, const char *path, Error *err) {
    Arena *arena = reader->file_arena = arena_new();
    reader->next.is_json = file_is_parquet(path);
    if (reader->next.is_json) {
        reader->items = json_items_of_parquet(arena, path, err);
        return reader->items != NULL;
    }
    reader->stream = stream_open(arena, path, err);
    if (!reader->stream) return false;
    Bytes start;
    if (!stream_peek(reader->stream, SNIFF_BYTES, &start, err)) return error_context(err, "%s", path);
    const FileKind kind = file_kind_by_name(path);
    reader->next.is_json = kind == KIND_JSON || (kind == KIND_UNKNOWN && looks_like_json(start));
    if (reader->next.is_json) reader->items = json_items_of_stream(arena, reader->stream);
    return reader->next.is_json || reader->tokenizer ||
           user_error(err,
                      "%s: this is text, but the model has no tokenizer.\n"
                      "Pass --tokenizer-model, or give JSON lines of \"input_ids\".",
                      path);
}

/* Leaves `piece->text.data` NULL at the end of the file. */
static bool next_record(PieceReader *reader, Piece *piece, Error *err) {
    Bytes text;
    const bool ok = json_items_next(reader->items, &text, &reader->next.line, err);
    *piece = reader->next;
    piece->text = text;
    return ok;
}

/* Moves back to the start of a character that is not a space. */
static size_t context_edge(Bytes text, size_t at) {
    while (at > 0 && (utf8_continues(text.data[at]) || is_space(text.data[at]))) at--;
    return at;
}

/* A cut is tried only at the end of a word, where no pattern that splits text remembers what came before. It is kept if
 * the text up to it has the same ids with and without what follows. The next piece repeats that text as context, so a
 * tokenizer that treats the start of its input specially does not take the cut for a start. */
static bool try_cut(const PieceReader *reader, Bytes text, size_t cut, Piece *next) {
    const char before = text.data[cut - 1], after = text.data[cut];
    const bool after_letter = isalpha((unsigned char)before) || utf8_continues(before);
    if (!(is_space(after) && !is_space(before)) && !(ispunct((unsigned char)after) && after_letter)) return false;

    const size_t start = context_edge(text, cut - CONTEXT_BYTES), end = context_edge(text, cut + CONTEXT_BYTES);
    if (end <= cut) return false;
    Arena *arena = arena_new();
    TokenList left = {0}, both = {0};
    Error ignored; /* tokenising the piece will report it */
    const bool encoded =
        tokenizer_encode(reader->tokenizer, arena, bytes_between(text, start, cut), false, &left, &ignored) &&
        tokenizer_encode(reader->tokenizer, arena, bytes_between(text, start, end), false, &both, &ignored);
    const bool safe = !encoded || (left.count > 0 && left.count <= both.count &&
                                   memcmp(left.items, both.items, (size_t)left.count * sizeof *left.items) == 0);
    if (safe) {
        next->context = cut - start;
        next->context_tokens = left.count;
    }
    arena_free(arena);
    return safe;
}

/* Finds the first safe cut after PIECE_BYTES, or the end of the file. */
static bool find_cut(PieceReader *reader, Bytes *text, size_t *cut, Error *err) {
    for (*cut = reader->next.context + PIECE_BYTES;; ++*cut) {
        if (!stream_peek(reader->stream, *cut + CONTEXT_BYTES + 1, text, err)) return false;
        if (text->size <= *cut + CONTEXT_BYTES) break;
        if (reader->by_bytes ? !utf8_continues(text->data[*cut]) : try_cut(reader, *text, *cut, &reader->next)) {
            return true;
        }
    }
    *cut = text->size;
    return true;
}

static bool check_encoding(PieceReader *reader, const Piece *piece, Error *err) {
    const size_t valid = utf8_valid_length(piece->text);
    if (valid == piece->text.size) return true;
    const int64_t line = piece->line + count_line_ends(piece->text.data, valid);
    const unsigned byte = (unsigned char)piece->text.data[valid];
    if (reader->by_bytes && !piece->is_json) {
        if (!reader->warned) {
            log_warning("%s:%lld: the byte 0x%02X is not UTF-8; such bytes are taken as they are.",
                        reader->paths.items[piece->file], (long long)line, byte);
        }
        reader->warned = true;
        return true;
    }
    reader->next.line = line;
    return user_error(err, "the byte 0x%02X is not UTF-8.\nSave the file as UTF-8, for example with iconv.", byte);
}

static bool next_stretch(PieceReader *reader, Piece *piece, Error *err) {
    *piece = reader->next;
    Bytes text;
    size_t cut;
    if (!find_cut(reader, &text, &cut, err)) return false;
    piece->text = (Bytes){text.data, cut};
    piece->last = cut == text.size;
    if (piece->last) return true;
    const size_t done = cut - reader->next.context;
    stream_skip(reader->stream, done);
    reader->next.line += count_line_ends(text.data, done);
    reader->next.first = false;
    return true;
}

/* An error's message lacks the place, which is `reader->next`. */
static bool next_in_file(PieceReader *reader, Arena *arena, Piece *piece, Error *err) {
    if (!(reader->next.is_json ? next_record(reader, piece, err) : next_stretch(reader, piece, err))) return false;
    if (piece->text.data) {
        if (!check_encoding(reader, piece, err)) return false;
        piece->text.data = arena_copy(arena, piece->text.data, piece->text.size);
    }
    if (piece->last || !piece->text.data) close_file(reader);
    return true;
}

bool pieces_next(PieceReader *reader, Arena *arena, Piece *piece, Error *err) {
    *piece = (Piece){0};
    while (!piece->text.data) {
        if (!reader->file_arena) {
            if (reader->next.file + 1 == reader->paths.count) return true;
            reader->next = (Piece){.file = reader->next.file + 1, .line = 1, .first = true};
            if (!start_file(reader, reader->paths.items[reader->next.file], err)) return false;
        }
        if (!next_in_file(reader, arena, piece, err)) {
            return error_context(err, "%s:%lld", reader->paths.items[reader->next.file], (long long)reader->next.line);
        }
    }
    return true;
}
