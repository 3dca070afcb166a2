#include "data/cache.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include "base/log.h"
#include "formats/http.h"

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

/* The lock goes with its process, however that ends. It only saves work: an entry appears whole or not at all, so on a
 * file system without locks each process makes its own. */
static int take_lock(const char *lock_path, const char *path) {
    const int lock = open(lock_path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (lock < 0 || flock(lock, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK) return lock;
    log_info("Waiting for another process to write %s.", path);
    while (flock(lock, LOCK_EX) != 0 && errno == EINTR) continue;
    return lock;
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
    const int lock = take_lock(lock_path, path);
    const CacheOutcome outcome = adopt(arena, entry, path) ? CACHE_FOUND : make(arena, entry, path, err);
    if (lock >= 0) {
        unlink(lock_path);
        close(lock);
    }
    return outcome;
}
