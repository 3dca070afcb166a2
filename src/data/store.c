#include "data/store.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/scratch.h"
#include "formats/indexed.h"
#include "text/chat.h"

static const char magic[8] = "BRAIDTOK";

typedef struct Header {
    char magic[sizeof magic];
    uint32_t version;
    uint8_t type, has_masks, has_text_files, has_routes;
    int64_t files, documents, tokens;
    uint64_t fingerprint; /* of the tokens, masks, routes and borders, and not of where they came from */
} Header;

typedef struct Entry {
    int64_t end; /* the tokens in this document and all before it */
    int64_t file, line;
} Entry;

typedef struct StoreWriter {
    Header header;
    FILE *tokens, *masks, *entries, *routes;
    int64_t route_width;
    int64_t document_start;
    XXH3_state_t *hash;
} StoreWriter;

static int64_t masks_offset(const Header *header) {
    return (int64_t)sizeof *header + header->tokens * token_type_size(header->type);
}

static int64_t entries_offset(const Header *header) {
    return round_up(masks_offset(header) + (header->has_masks ? header->tokens : 0), sizeof(int64_t));
}

static int64_t routes_offset(const Header *header) {
    return entries_offset(header) + header->documents * (int64_t)sizeof(Entry);
}

static int64_t routes_bytes(int64_t tokens, int64_t width) {
    return (int64_t)sizeof width + tokens * width * (int64_t)sizeof(uint16_t);
}

/* Tokens without a mask leave a hole in the file, which reads as zeros: learnt. */
static void add_mask(StoreWriter *writer, const Fragment *fragment) {
    writer->header.has_masks = true;
    if (ftello(writer->masks) != writer->header.tokens) fseeko(writer->masks, writer->header.tokens, SEEK_SET);
    for (int64_t i = 0; i < fragment->length; i++) putc_unlocked(!fragment->loss_mask[i], writer->masks);
    XXH3_64bits_update(writer->hash, fragment->loss_mask, (size_t)fragment->length);
}

/* Likewise, a hole reads as no routes. */
static void add_routes(StoreWriter *writer, const Fragment *fragment) {
    if (!writer->header.has_routes) fwrite(&writer->route_width, sizeof writer->route_width, 1, writer->routes);
    writer->header.has_routes = true;
    const int64_t start = routes_bytes(writer->header.tokens, writer->route_width);
    const int64_t count = fragment->length * writer->route_width;
    if (ftello(writer->routes) != start) fseeko(writer->routes, start, SEEK_SET);
    for (int64_t i = 0; i < count; i++) {
        const uint16_t entry = (uint16_t)(fragment->routes[i] + 1);
        fwrite_unlocked(&entry, sizeof entry, 1, writer->routes);
    }
    XXH3_64bits_update(writer->hash, fragment->routes, (size_t)count * sizeof *fragment->routes);
}

static void add_fragment(StoreWriter *writer, const Fragment *fragment) {
    Header *header = &writer->header;
    if (fragment->loss_mask) add_mask(writer, fragment);
    if (fragment->routes) add_routes(writer, fragment);
    tokens_write(writer->tokens, header->type, fragment->ids, fragment->length);
    XXH3_64bits_update(writer->hash, fragment->ids, (size_t)fragment->length * sizeof *fragment->ids);
    header->tokens += fragment->length;
    if (!fragment->ends_sequence || header->tokens == writer->document_start) return;

    const Entry entry = {.end = header->tokens, .file = fragment->file, .line = fragment->line};
    fwrite(&entry, sizeof entry, 1, writer->entries);
    XXH3_64bits_update(writer->hash, &entry.end, sizeof entry.end);
    header->documents++;
    header->has_text_files |= fragment->line == 0;
    writer->document_start = header->tokens;
}

static bool append_routes(const StoreWriter *writer) {
    const Header *header = &writer->header;
    if (!header->has_routes) return true;
    const int64_t end = routes_offset(header) + routes_bytes(header->tokens, writer->route_width);
    return scratch_copy(writer->routes, writer->tokens) && fflush(writer->tokens) == 0 &&
           ftruncate(fileno(writer->tokens), end) == 0;
}

static bool finish(StoreWriter *writer) {
    FILE *file = writer->tokens;
    writer->header.fingerprint = XXH3_64bits_digest(writer->hash);
    return scratch_copy(writer->masks, file) && fseeko(file, entries_offset(&writer->header), SEEK_SET) == 0 &&
           scratch_copy(writer->entries, file) && append_routes(writer) && fseeko(file, 0, SEEK_SET) == 0 &&
           fwrite(&writer->header, sizeof writer->header, 1, file) == 1 && fflush(file) == 0;
}

static void free_hash(void *hash) {
    XXH3_freeState(hash);
}

static TokenType narrowest_type(int64_t vocabulary) {
    if (vocabulary <= UINT8_MAX + 1) return TOKEN_U8;
    return vocabulary <= UINT16_MAX + 1 ? TOKEN_U16 : TOKEN_I32;
}

static bool write_store(Arena *arena, FILE *file, const char *directory, StringList paths, const Encoding *encoding,
                        Error *err) {
    StoreWriter writer = {
        .tokens = file, .hash = XXH3_createState(), .route_width = route_width(encoding->vocabulary.routes)};
    arena_defer(arena, free_hash, writer.hash);
    XXH3_64bits_reset(writer.hash);
    writer.masks = scratch_open(arena, directory, err);
    if (writer.masks) writer.entries = scratch_open(arena, directory, err);
    if (writer.entries) writer.routes = scratch_open(arena, directory, err);
    if (!writer.routes) return false;
    writer.header =
        (Header){.version = STORE_VERSION, .type = narrowest_type(encoding->vocabulary.size), .files = paths.count};
    memcpy(writer.header.magic, magic, sizeof magic);
    fwrite(&writer.header, sizeof writer.header, 1, file);

    FragmentReader *reader = fragments_open(arena, paths, encoding);
    while (!ferror(file)) {
        const Fragment *fragment;
        if (!fragments_next(reader, &fragment, err)) return false;
        if (!fragment) break;
        add_fragment(&writer, fragment);
    }
    return (!ferror(file) && finish(&writer)) ||
           system_error(err, "cannot keep the tokens in %s: %s.\nPass a --data-cache-path that has room.",
                        directory ? directory : "memory", strerror(errno));
}

bool store_write(FILE *file, const char *directory, StringList paths, const Encoding *encoding, Error *err) {
    Arena *arena = arena_new();
    const bool ok = write_store(arena, file, directory, paths, encoding, err);
    chat_rest(encoding->vocabulary.tokenizer);
    arena_free(arena);
    return ok;
}

typedef struct Store {
    Corpus corpus;
    StringList paths;
    Vocabulary vocabulary;
    TokenType type;
    const char *tokens, *ignored;
    const Entry *entries;
    const uint16_t *routes;
} Store;

static int64_t document_start(const Store *store, int64_t document) {
    return document == 0 ? 0 : store->entries[document - 1].end;
}

static int64_t document_length(const Corpus *corpus, int64_t document) {
    const Store *store = (const Store *)corpus;
    return store->entries[document].end - document_start(store, document);
}

/* False if a route is neither whole nor absent. */
static bool read_routes(const Store *store, int64_t start, const Record *part) {
    const RouteShape shape = store->vocabulary.routes;
    const int64_t width = route_width(shape);
    for (int64_t i = 0; part->routes && i < part->length * width; i++) {
        const int32_t expert = part->routes[i] = store->routes[start * width + i] - 1;
        if (expert >= shape.experts || (expert < 0) != (part->routes[i - i % shape.top_k] < 0)) return false;
    }
    return true;
}

static bool read_document(const Corpus *corpus, int64_t document, int64_t offset, const Record *part, Error *err) {
    const Store *store = (const Store *)corpus;
    const int64_t start = document_start(store, document) + offset;
    for (int64_t i = 0; i < part->length && part->loss_mask; i++) {
        part->loss_mask[i] = !corpus->has_masks || !store->ignored[start + i];
    }
    const char *stored = store->tokens + start * token_type_size(store->type);
    return (tokens_read(part->ids, stored, store->type, part->length, store->vocabulary.size, err) &&
            read_routes(store, start, part)) ||
           user_error(err, "the cached tokens of %s are damaged.\nEmpty the folder of --data-cache-path.",
                      corpus->name);
}

static const char *document_place(const Corpus *corpus, Arena *arena, int64_t document) {
    const Store *store = (const Store *)corpus;
    const Entry *entry = &store->entries[document];
    return place_of(arena, store->paths.items[entry->file], entry->line);
}

static bool header_is_sound(const Header *header, int64_t bytes, int64_t files, int64_t width) {
    if (memcmp(header->magic, magic, sizeof magic) != 0 || header->version < 1 || header->version > STORE_VERSION)
        return false;
    if (header->type < TOKEN_U8 || header->type > TOKEN_U16 || header->files != files) return false;
    if (header->tokens < 0 || header->tokens > bytes || header->documents < 0 || header->documents > bytes)
        return false;
    if (!header->has_routes) return routes_offset(header) == bytes;
    return routes_offset(header) + routes_bytes(header->tokens, width) == bytes &&
           memcmp((const char *)header + routes_offset(header), &width, sizeof width) == 0;
}

static bool entries_are_sound(const Store *store) {
    for (int64_t d = 0; d < store->corpus.documents; d++) {
        const Entry *entry = &store->entries[d];
        if (entry->end <= document_start(store, d) || entry->file < 0 || entry->file >= store->paths.count)
            return false;
    }
    return document_start(store, store->corpus.documents) == store->corpus.tokens;
}

const Corpus *store_open(Arena *arena, Bytes bytes, StringList paths, Vocabulary vocabulary) {
    const int64_t width = route_width(vocabulary.routes);
    const Header *header = (const Header *)bytes.data;
    if (bytes.size < sizeof *header || !header_is_sound(header, (int64_t)bytes.size, paths.count, width)) return NULL;
    Store *store = ARENA_NEW(arena, Store);
    *store = (Store){.paths = paths,
                     .vocabulary = vocabulary,
                     .type = header->type,
                     .tokens = bytes.data + sizeof *header,
                     .ignored = bytes.data + masks_offset(header),
                     .entries = (const Entry *)(bytes.data + entries_offset(header))};
    if (header->has_routes) store->routes = (const uint16_t *)(bytes.data + routes_offset(header) + sizeof width);
    const char *name = paths.items[0];
    if (paths.count > 1) name = arena_printf(arena, "%s and %lld more", name, (long long)paths.count - 1);
    store->corpus = (Corpus){.name = name,
                             .documents = header->documents,
                             .tokens = header->tokens,
                             .fingerprint = header->fingerprint,
                             .has_masks = header->has_masks,
                             .has_text_files = header->has_text_files,
                             .route_width = header->has_routes ? width : 0,
                             .length = document_length,
                             .read = read_document,
                             .place = document_place};
    return entries_are_sound(store) ? &store->corpus : NULL;
}
