/* Decides where the store of some files lives: in the cache, in a temporary file, or in memory. */
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/log.h"
#include "base/random.h"
#include "base/scratch.h"
#include "data/store.h"
#include "formats/http.h"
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

static bool hash_file(const char *path, uint64_t *key, Error *err) {
    Arena *arena = arena_new();
    Bytes bytes;
    const bool ok = file_map(arena, path, &bytes, err);
    if (ok) *key = XXH3_64bits_withSeed(bytes.data, bytes.size, *key);
    arena_free(arena);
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

static const char *default_cache(Arena *arena) {
    const char *cache = environment_text("XDG_CACHE_HOME"), *home = environment_text("HOME");
    if (cache) return path_join(arena, cache, "braid");
    return home ? path_join(arena, home, ".cache/braid") : NULL;
}

static const Corpus *open_file(Arena *arena, const Inputs *inputs, const char *path, Error *err) {
    Bytes bytes;
    if (!file_map(arena, path, &bytes, err)) return NULL;
    const Corpus *corpus = store_open(arena, bytes, inputs->paths, inputs->encoding.vocabulary);
    if (!corpus) error_set(err, ERROR_SYSTEM, "%s is damaged.", path);
    return corpus;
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

static const Corpus *open_cached(Arena *arena, const Inputs *inputs, const char *directory, Error *err) {
    uint64_t key;
    if (!cache_key(inputs, &key, err)) return NULL;
    const char *path = path_join(arena, directory, arena_printf(arena, "%016llx.tokens", (unsigned long long)key));
    Error problem;
    const Corpus *corpus = open_file(arena, inputs, path, &problem);
    if (corpus) {
        log_info("The tokens of %s come from %s.", corpus->name, path);
        return corpus;
    }
    Output *output = directory_create(directory, &problem) ? output_open(arena, path, &problem) : NULL;
    if (!output) {
        log_warning("%s The tokens will not be kept for the next run; --data-cache-path chooses another place.",
                    problem.message);
        return build_temporary(arena, inputs, err);
    }
    log_info("Tokenising %s into %s.", human_bytes((double)inputs->bytes).text, path);
    const bool ok =
        store_write(output->stream, directory, inputs->paths, &inputs->encoding, err) && output_commit(output, err);
    return ok ? open_file(arena, inputs, path, err) : NULL;
}

const Corpus *corpus_tokenised(Arena *arena, StringList paths, const Options *options, Vocabulary vocabulary,
                               Error *err) {
    Inputs inputs = {.paths = paths, .encoding = encoding_from_options(options, vocabulary)};
    inputs.encoding.end_texts = true;
    if (!measure(&inputs, err)) return NULL;
    const char *directory = options_text(options, "data-cache-path");
    if (!directory && inputs.bytes >= SMALL_BYTES) directory = default_cache(arena);
    if (directory && inputs.regular) return open_cached(arena, &inputs, directory, err);
    return build_temporary(arena, &inputs, err);
}
