/* Decides where the store of some files lives: in the cache, in a temporary file, or in memory. */
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/environment.h"
#include "base/log.h"
#include "base/random.h"
#include "base/scratch.h"
#include "data/cache.h"
#include "data/store.h"
#include "text/chat.h"

/* Files below the first size take about a second to tokenise. Those above the second take too long to read at each
 * start, so they are known by their sizes, times and inodes instead of by their bytes. */
enum { SMALL_BYTES = 4 << 20, HASHED_BYTES = 1 << 30 };

typedef struct Inputs {
    StringList paths;
    Encoding encoding;
    bool regular; /* none is a pipe, which cannot be read twice */
    int64_t bytes;
    uint64_t stamp;
} Inputs;

static uint64_t hash_text(uint64_t seed, const char *text) {
    return XXH3_64bits_withSeed(text, strlen(text), seed);
}

static bool measure(Inputs *inputs, Error *err) {
    inputs->regular = true;
    for (int64_t i = 0; i < inputs->paths.count; i++) {
        struct stat s;
        if (stat(inputs->paths.items[i], &s) != 0) return errno_error(err, "open", inputs->paths.items[i]);
        inputs->regular &= S_ISREG(s.st_mode);
        inputs->bytes += s.st_size;
        const int64_t facts[] = {s.st_size,         (int64_t)s.st_ino, s.st_mtim.tv_sec,
                                 s.st_mtim.tv_nsec, s.st_ctim.tv_sec,  s.st_ctim.tv_nsec};
        inputs->stamp = XXH3_64bits_withSeed(facts, sizeof facts, inputs->stamp);
    }
    return true;
}

/* A block at a time, since a mapping would make the whole file resident. */
static bool hash_file(const char *path, uint64_t *key, Error *err) {
    FILE *file = fopen(path, "rbe");
    if (!file) return errno_error(err, "open", path);
    XXH3_state_t *state = XXH3_createState();
    REQUIRE(state);
    XXH3_64bits_reset_withSeed(state, *key);
    char block[1 << 16];
    while (!feof(file) && !ferror(file)) XXH3_64bits_update(state, block, fread(block, 1, sizeof block, file));
    const bool ok = !ferror(file) || errno_error(err, "read", path);
    *key = XXH3_64bits_digest(state);
    XXH3_freeState(state);
    fclose(file);
    return ok;
}

/* Covers all that the tokens depend on. */
static bool cache_key(const Inputs *inputs, uint64_t *key, Error *err) {
    const Encoding *encoding = &inputs->encoding;
    const Tokenizer *tokenizer = encoding->vocabulary.tokenizer;
    const bool hashed = inputs->bytes <= HASHED_BYTES;
    const uint64_t facts[] = {STORE_VERSION,
                              tokenizer ? tokenizer_fingerprint(tokenizer) : 0,
                              tokenizer ? (uint64_t)tokenizer_end_token(tokenizer) : 0,
                              chat_fingerprint(tokenizer),
                              (uint64_t)encoding->vocabulary.size,
                              encoding->keys_only,
                              encoding->specials,
                              hashed ? 0 : inputs->stamp};
    *key = XXH3_64bits(facts, sizeof facts);
    *key = XXH3_64bits_withSeed(&encoding->vocabulary.routes, sizeof(RouteShape), *key);
    for (int64_t i = 0; i < encoding->keys.count; i++) *key = hash_text(*key, encoding->keys.items[i]);
    for (int64_t i = 0; i < inputs->paths.count; i++) {
        *key = random_bits(*key, file_kind_by_name(inputs->paths.items[i]));
        if (hashed && !hash_file(inputs->paths.items[i], key, err)) return false;
    }
    return true;
}

/* Tokenises into a file that vanishes with the process. */
static const Corpus *build_temporary(Arena *arena, const Inputs *inputs, Error *err) {
    const char *directory = environment_text("TMPDIR");
    if (!directory) directory = access("/var/tmp", W_OK) == 0 ? "/var/tmp" : "/tmp"; /* /tmp is often in memory */
    if (inputs->regular && inputs->bytes < SMALL_BYTES) directory = NULL;
    FILE *file = scratch_open(arena, directory, err);
    if (!file || !store_write(file, directory, inputs->paths, &inputs->encoding, err)) return NULL;
    Bytes bytes;
    if (!scratch_map(arena, file, &bytes)) {
        error_set_errno(err, "map the tokens of", inputs->paths.items[0]);
        return NULL;
    }
    const Corpus *corpus = store_open(arena, bytes, inputs->paths, inputs->encoding.vocabulary);
    REQUIRE(corpus);
    return corpus;
}

typedef struct CachedStore {
    Arena *arena;
    const Inputs *inputs;
    const Corpus *corpus;
} CachedStore;

static bool write_cached(void *context, FILE *file, const char *path, Error *err) {
    const CachedStore *store = context;
    const Inputs *inputs = store->inputs;
    log_info("Tokenising %s into %s.", human_bytes((double)inputs->bytes).text, path);
    return store_write(file, path_parent(store->arena, path), inputs->paths, &inputs->encoding, err);
}

static bool adopt_cached(void *context, Bytes content) {
    CachedStore *store = context;
    store->corpus = store_open(store->arena, content, store->inputs->paths, store->inputs->encoding.vocabulary);
    return store->corpus != NULL;
}

/* Also true if the files cannot be read, which tokenising then reports. */
static bool has_revised_key(const Inputs *inputs) {
    if (inputs->encoding.keys_only) return false;
    Arena *arena = arena_new();
    PieceReader *reader = pieces_open(arena, inputs->paths, inputs->encoding.vocabulary.tokenizer);
    bool found = false, more = true;
    while (more && !found) {
        Arena *scratch = arena_new();
        Piece piece = {0};
        Error ignored;
        found = !pieces_next(reader, scratch, &piece, &ignored) || piece_has_revised_key(&piece);
        more = piece.text.data != NULL;
        arena_free(scratch);
    }
    arena_free(arena);
    return found;
}

/* An entry under the plain key dates from before the keys of piece_has_revised_key were read. It still serves files
 * that have none, and must: making it anew may take hours, and would change the date that a template wrote. A link
 * gives it the revised key, so that the files are searched only once. */
static uint64_t revised_key(Arena *arena, const Inputs *inputs, CacheEntry entry) {
    const uint64_t plain = entry.key;
    const char *older = cache_path(arena, &entry);
    entry.key = random_key(plain, "labels and system parts");
    const char *newer = cache_path(arena, &entry);
    if (path_exists(newer) || !path_exists(older) || has_revised_key(inputs)) return entry.key;
    return link(older, newer) == 0 || path_exists(newer) ? entry.key : plain;
}

static const Corpus *open_cached(Arena *arena, const Inputs *inputs, const char *directory, Error *err) {
    CachedStore store = {arena, inputs};
    CacheEntry entry = {directory, .extension = "tokens", .context = &store, .write = write_cached,
                        .adopt = adopt_cached};
    if (!cache_key(inputs, &entry.key, err)) return NULL;
    entry.key = revised_key(arena, inputs, entry);
    const CacheOutcome outcome = cache_fetch(arena, &entry, err);
    if (outcome == CACHE_FOUND)
        log_info("The tokens of %s come from %s.", store.corpus->name, cache_path(arena, &entry));
    return outcome == CACHE_UNWRITABLE ? build_temporary(arena, inputs, err) : store.corpus;
}

const Corpus *corpus_tokenised(Arena *arena, StringList paths, const Options *options, Vocabulary vocabulary,
                               Error *err) {
    Inputs inputs = {.paths = paths, .encoding = encoding_from_options(options, vocabulary)};
    inputs.encoding.end_texts = true;
    if (!measure(&inputs, err)) return NULL;
    /* A template that writes the date is rendered once, so that the run can be resumed on another day. */
    const bool keep = inputs.bytes >= SMALL_BYTES || chat_reads_clock(vocabulary.tokenizer);
    const char *directory = cache_directory(arena, options, keep);
    if (directory && inputs.regular) return open_cached(arena, &inputs, directory, err);
    return build_temporary(arena, &inputs, err);
}
