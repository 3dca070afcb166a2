#include "train/run_directory.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/log.h"
#include "train/checkpoint.h"

static const char checkpoint_prefix[] = "iter_", removed_suffix[] = ".braid-removed";

typedef struct Lock {
    const char *directory, *path;
    bool made_directory;
    int descriptor;
} Lock;

static void release_lock(void *resource) {
    const Lock *lock = resource;
    unlink(lock->path);
    close(lock->descriptor);
    if (lock->made_directory) rmdir(lock->directory); /* which succeeds if the run was refused before it wrote */
}

static bool report_holder(const Lock *lock, Error *err) {
    char holder[128] = {0};
    const bool known = pread(lock->descriptor, holder, sizeof holder - 1, 0) > 0;
    return user_error(err, "--save: another run is using %s%s%s.\nStop it, or choose another --save.", lock->directory,
                      known ? ": " : "", holder);
}

static void sign_lock(const Lock *lock) {
    char host[64] = {0};
    gethostname(host, sizeof host - 1);
    if (ftruncate(lock->descriptor, 0) == 0) dprintf(lock->descriptor, "process %d on %s", (int)getpid(), host);
}

/* A holder removes the file before it lets go, and a lock on a removed file excludes nobody. */
static bool is_still_named(const Lock *lock) {
    struct stat own, named;
    return fstat(lock->descriptor, &own) == 0 && stat(lock->path, &named) == 0 && own.st_ino == named.st_ino;
}

bool run_directory_lock(Arena *arena, const char *directory, Error *err) {
    enum { ATTEMPTS = 10 };
    Lock *lock = ARENA_NEW(arena, Lock);
    *lock = (Lock){directory, path_join(arena, directory, ".lock"), !path_exists(directory)};
    for (int attempt = 1;; attempt++) {
        if (!directory_create(directory, err)) return error_context(err, "--save");
        lock->descriptor = open(lock->path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
        if (lock->descriptor < 0) return errno_error(err, "write to", directory);
        const int failure = flock(lock->descriptor, LOCK_EX | LOCK_NB) == 0 ? 0 : errno;
        if (failure == EWOULDBLOCK) {
            const bool ok = report_holder(lock, err);
            close(lock->descriptor);
            return ok;
        }
        if (failure != 0)
            log_warning("cannot lock %s: %s. Nothing keeps a second run out of it.", directory, strerror(failure));
        if (failure != 0 || is_still_named(lock) || attempt == ATTEMPTS) break;
        close(lock->descriptor);
    }
    sign_lock(lock);
    arena_defer(arena, release_lock, lock);
    return true;
}

/* Of a name or a path that is iter_N; else -1. */
static int64_t iteration_named(const char *path) {
    const char *slash = strrchr(path, '/'), *name = slash ? slash + 1 : path;
    if (!text_starts_with(name, checkpoint_prefix)) return -1;
    const char *digits = name + strlen(checkpoint_prefix);
    return *digits && digits[strspn(digits, "0123456789")] == '\0' ? strtoll(digits, NULL, 10) : -1;
}

static int newest_first(const void *left, const void *right) {
    const int64_t a = iteration_named(*(const char *const *)left), b = iteration_named(*(const char *const *)right);
    return (a < b) - (a > b);
}

/* Adds the paths of the checkpoints before `iteration` that braid wrote, the newest first. */
static bool list_earlier(Arena *arena, const char *directory, int64_t iteration, StringList *paths, Error *err) {
    StringList names = {0};
    if (path_is_directory(directory) && !directory_list(arena, directory, &names, err)) return false;
    if (names.count > 1) qsort(names.items, (size_t)names.count, sizeof *names.items, newest_first);
    for (int64_t i = 0; i < names.count; i++) {
        const int64_t own = iteration_named(names.items[i]);
        const char *path = path_join(arena, directory, names.items[i]);
        if (own >= 0 && own < iteration && checkpoint_is_braids(arena, path)) LIST_PUSH(arena, *paths, path);
    }
    return true;
}

/* What the directory names as its newest, and those before that. If it names none that is there, `why` says so. */
static bool list_candidates(Arena *arena, const char *directory, StringList *paths, Error *why, Error *err) {
    const char *named = NULL, *marker = path_join(arena, directory, LATEST_CHECKPOINT_FILE);
    if (latest_checkpoint(arena, directory, &named, why) && !named)
        error_set(why, ERROR_NONE, "%s is missing.", marker);
    if (named && !path_is_directory(named))
        error_set(why, ERROR_USER, "%s names %s, which does not exist.", marker, named);
    if (named && path_is_directory(named)) LIST_PUSH(arena, *paths, named);
    return list_earlier(arena, directory, named ? iteration_named(named) : INT64_MAX, paths, err);
}

bool run_directory_newest(Arena *arena, Group *all, const char *directory, const char **path, StringList *damaged,
                          Error *err) {
    StringList paths = {0};
    Error unnamed = {0};
    *path = NULL;
    if (!list_candidates(arena, directory, &paths, &unnamed, err)) return false;
    if (paths.count == 0) {
        if (unnamed.kind != ERROR_NONE) *err = unnamed;
        return unnamed.kind == ERROR_NONE;
    }
    if (unnamed.message[0]) log_warning("%s Looking for the newest whole checkpoint.", unnamed.message);
    for (int64_t i = 0; i < paths.count; i++) {
        if (checkpoint_verify(all, paths.items[i], err)) {
            *path = paths.items[i];
            return true;
        }
        if (err->kind != ERROR_USER) return false;
        LIST_PUSH(arena, *damaged, paths.items[i]);
        if (i + 1 < paths.count) log_warning("%s Going back to %s.", err->message, paths.items[i + 1]);
    }
    const Error last = *err;
    return user_error(err,
                      "%s\nNo earlier checkpoint is left. Restore it from a copy, or start again in a new directory.",
                      last.message);
}

static bool is_leftover(const char *name) {
    if (text_starts_with(name, checkpoint_prefix)) {
        return text_ends_with(name, ".braid-partial") || text_ends_with(name, ".braid-replaced") ||
               text_ends_with(name, removed_suffix);
    }
    return (strstr(name, ".txt.") || strstr(name, ".json.")) && text_ends_with(name, ".partial");
}

static bool set_aside(Arena *arena, const char *directory, const char *path, Error *err) {
    const char *aside = path_join(arena, directory, arena_printf(arena, "damaged_%s", strrchr(path, '/') + 1));
    if (!path_remove(aside, err)) return false;
    if (rename(path, aside) != 0) return errno_error(err, "rename", path);
    log_info("The damaged checkpoint is now %s, which you may remove.", aside);
    return true;
}

bool run_directory_tidy(const char *directory, StringList damaged, Error *err) {
    Arena *arena = arena_new();
    StringList names;
    bool ok = directory_list(arena, directory, &names, err);
    for (int64_t i = 0; ok && i < names.count; i++) {
        if (is_leftover(names.items[i])) ok = path_remove(path_join(arena, directory, names.items[i]), err);
    }
    for (int64_t i = 0; ok && i < damaged.count; i++) ok = set_aside(arena, directory, damaged.items[i], err);
    arena_free(arena);
    return ok;
}

Retention retention_from_options(const Options *options) {
    const int64_t newest = options_int(options, "keep-last"), interval = options_int(options, "save-retain-interval");
    return (Retention){newest == 0 && interval > 0 ? 1 : newest, interval};
}

/* It loses its name first, so that no checkpoint is ever seen in part. */
static bool remove_checkpoint(Arena *arena, const char *path, Error *err) {
    const char *removed = arena_printf(arena, "%s%s", path, removed_suffix);
    return (rename(path, removed) == 0 || errno_error(err, "remove", path)) && path_remove(removed, err);
}

bool run_directory_advance(const char *directory, int64_t iteration, Retention retention, Error *err) {
    Arena *arena = arena_new();
    const char *number = arena_printf(arena, "%lld", (long long)iteration);
    StringList earlier = {0};
    bool ok = file_write(path_join(arena, directory, LATEST_CHECKPOINT_FILE), number, strlen(number), err) &&
              directory_sync(directory, err) &&
              (retention.newest == 0 || list_earlier(arena, directory, iteration, &earlier, err));
    for (int64_t i = max_i64(retention.newest - 1, 0); ok && i < earlier.count; i++) {
        const bool retained = retention.interval > 0 && iteration_named(earlier.items[i]) % retention.interval == 0;
        if (!retained) ok = remove_checkpoint(arena, earlier.items[i], err);
    }
    arena_free(arena);
    return ok;
}
