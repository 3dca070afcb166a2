#include "data/cache.h"

#include <unistd.h>

#include "base/environment.h"
#include "base/log.h"

const char *cache_directory(Arena *arena, const Options *options, bool large) {
    if (options_has(options, "data-cache-path") || !large) return options_text(options, "data-cache-path");
    const char *cache = environment_text("XDG_CACHE_HOME"), *home = environment_text("HOME");
    if (cache) return path_join(arena, cache, "braid");
    return home ? path_join(arena, home, ".cache/braid") : NULL;
}

const char *cache_path(Arena *arena, const CacheEntry *entry) {
    const char *name = arena_printf(arena, "%016llx.%s", (unsigned long long)entry->key, entry->extension);
    return path_join(arena, entry->directory, name);
}

static bool adopt(Arena *arena, const CacheEntry *entry, const char *path) {
    Bytes content;
    Error ignored;
    return file_map(arena, path, &content, &ignored) && entry->adopt(entry->context, content);
}

static CacheOutcome give_up(const Error *problem) {
    log_warning("%s Nothing will be kept there for the next run; --data-cache-path chooses another place.",
                problem->message);
    return CACHE_UNWRITABLE;
}

static CacheOutcome make(Arena *arena, const CacheEntry *entry, const char *path, Error *err) {
    Error problem;
    Output *output = output_open(arena, path, &problem);
    if (!output) return give_up(&problem);
    if (!entry->write(entry->context, output->stream, path, err) || !output_commit(output, err)) return CACHE_FAILED;
    if (adopt(arena, entry, path)) return CACHE_MADE;
    error_set(err, ERROR_SYSTEM, "%s is damaged.", path);
    return CACHE_FAILED;
}

CacheOutcome cache_fetch(Arena *arena, const CacheEntry *entry, Error *err) {
    const char *path = cache_path(arena, entry), *lock_path = arena_printf(arena, "%s.lock", path);
    if (adopt(arena, entry, path)) return CACHE_FOUND;
    Error problem;
    if (!directory_create(entry->directory, &problem)) return give_up(&problem);
    /* The lock only saves work: an entry appears whole or not at all, so without it each process makes its own. */
    const int lock = file_lock(lock_path, arena_printf(arena, "Waiting for another process to write %s.", path));
    const CacheOutcome outcome = adopt(arena, entry, path) ? CACHE_FOUND : make(arena, entry, path, err);
    if (lock >= 0) {
        unlink(lock_path);
        close(lock);
    }
    return outcome;
}
