#include "base/file.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/guard.h"
#include "base/log.h"

char *path_join(Arena *arena, const char *directory, const char *name) {
    return arena_printf(arena, "%s%s%s", directory, text_ends_with(directory, "/") ? "" : "/", name);
}

char *path_parent(Arena *arena, const char *path) {
    size_t length = strlen(path);
    while (length > 1 && path[length - 1] == '/') length--;
    while (length > 0 && path[length - 1] != '/') length--;
    if (length == 0) return arena_strdup(arena, ".");
    return arena_strndup(arena, path, length == 1 ? 1 : length - 1);
}

char *path_real(Arena *arena, const char *path) {
    char *real = realpath(path, NULL);
    char *copy = arena_strdup(arena, real ? real : path);
    free(real);
    return copy;
}

bool path_has_extension(const char *path, const char *extension) {
    const size_t length = strlen(path), tail = strlen(extension);
    return length >= tail && strcasecmp(path + length - tail, extension) == 0;
}

bool path_exists(const char *path) {
    return access(path, F_OK) == 0;
}

bool path_is_directory(const char *path) {
    struct stat status;
    return stat(path, &status) == 0 && S_ISDIR(status.st_mode);
}

static void guard_last_page(Bytes mapping, bool forbidden) {
    const size_t mapped = (size_t)round_up((int64_t)mapping.size, getpagesize());
    guard_memory(mapping.data + mapping.size, mapped - mapping.size, forbidden);
}

static void unmap(void *mapping) {
    const Bytes *bytes = mapping;
    guard_last_page(*bytes, false);
    munmap((void *)bytes->data, bytes->size);
}

bool descriptor_map(Arena *arena, int descriptor, size_t size, Bytes *bytes) {
    *bytes = (Bytes){""};
    if (size == 0) return true;
    void *data = mmap(NULL, size, PROT_READ, MAP_PRIVATE, descriptor, 0);
    if (data == MAP_FAILED) return false;
    *bytes = (Bytes){data, size};
    guard_last_page(*bytes, true);
    arena_defer(arena, unmap, arena_copy(arena, bytes, sizeof *bytes));
    return true;
}

static bool map_regular(Arena *arena, int descriptor, const char *path, Bytes *bytes, Error *err) {
    struct stat status;
    if (fstat(descriptor, &status) != 0) return errno_error(err, "read", path);
    if (!S_ISREG(status.st_mode)) return user_error(err, "%s is not a regular file.", path);
    return descriptor_map(arena, descriptor, (size_t)status.st_size, bytes) || errno_error(err, "map", path);
}

bool file_map(Arena *arena, const char *path, Bytes *bytes, Error *err) {
    const int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* opening a pipe must not hang */
    if (descriptor < 0) return errno_error(err, "open", path);
    const bool ok = map_regular(arena, descriptor, path, bytes, err);
    close(descriptor);
    return ok;
}

static void close_stream(void *stream) {
    fclose(stream);
}

FILE *file_owned(Arena *arena, FILE *stream) {
    if (stream) arena_defer(arena, close_stream, stream);
    return stream;
}

int file_lock(const char *path, const char *waiting_note) {
    const int lock = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (lock < 0 || flock(lock, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK) return lock;
    log_info("%s", waiting_note);
    while (flock(lock, LOCK_EX) != 0 && errno == EINTR) continue;
    return lock;
}

static int compare_names(const void *a, const void *b) {
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

bool directory_list(Arena *arena, const char *path, StringList *names, Error *err) {
    DIR *directory = opendir(path);
    if (!directory) return errno_error(err, "open", path);
    *names = (StringList){0};
    for (const struct dirent *entry = readdir(directory); entry; entry = readdir(directory)) {
        if (strcmp(entry->d_name, ".") == 0 || strcmp(entry->d_name, "..") == 0) continue;
        LIST_PUSH(arena, *names, arena_strdup(arena, entry->d_name));
    }
    closedir(directory);
    if (names->count > 1) qsort(names->items, (size_t)names->count, sizeof *names->items, compare_names);
    return true;
}

bool directory_create(const char *path, Error *err) {
    if (path_is_directory(path)) return true;
    Arena *arena = arena_new();
    const char *parent = path_parent(arena, path);
    bool ok = path_exists(parent) || strcmp(parent, path) == 0 || directory_create(parent, err);
    if (ok && mkdir(path, 0777) != 0 && !(errno == EEXIST && path_is_directory(path))) {
        ok = errno_error(err, "create the directory", path);
    }
    ok = ok && directory_sync(parent, err);
    arena_free(arena);
    return ok;
}

/* Pipes, and the directories of some file systems, have nothing to sync. */
static bool descriptor_sync(int descriptor) {
    return fsync(descriptor) == 0 || errno == EINVAL || errno == ENOTSUP || errno == EROFS;
}

bool directory_sync(const char *path, Error *err) {
    const int descriptor = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (descriptor < 0) return errno == EACCES || errno_error(err, "open", path); /* one may write and not list */
    const bool ok = descriptor_sync(descriptor) || errno_error(err, "write", path);
    close(descriptor);
    return ok;
}

bool stream_sync(FILE *stream, const char *path, Error *err) {
    return (fflush(stream) == 0 && descriptor_sync(fileno(stream))) || errno_error(err, "write", path);
}

bool directory_check_unused(const char *path, Error *err) {
    Arena *arena = arena_new();
    StringList names = {0};
    const bool listed = !path_exists(path) || directory_list(arena, path, &names, err);
    arena_free(arena);
    return listed && (names.count == 0 || user_error(err, "%s is not empty.\nName a new directory.", path));
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *walk) {
    return remove(path);
}

bool path_remove(const char *path, Error *err) {
    enum { OPEN_DIRECTORIES = 16 };
    if (nftw(path, remove_entry, OPEN_DIRECTORIES, FTW_DEPTH | FTW_PHYS) == 0 || errno == ENOENT) return true;
    return errno_error(err, "remove", path);
}

static void output_discard(void *resource) {
    Output *output = resource;
    if (output->stream) fclose(output->stream);
    if (output->temporary_path) unlink(output->temporary_path);
}

Output *output_open(Arena *arena, const char *path, Error *err) {
    Output *output = ARENA_NEW(arena, Output);
    output->path = arena_strdup(arena, path);
    output->temporary_path = arena_printf(arena, "%s.%d.partial", path, (int)getpid());
    output->stream = fopen(output->temporary_path, "wbe");
    if (!output->stream) {
        error_set_errno(err, "write", path);
        return NULL;
    }
    arena_defer(arena, output_discard, output);
    return output;
}

bool output_commit(Output *output, Error *err) {
    if (fflush(output->stream) != 0 || ferror(output->stream) || fsync(fileno(output->stream)) != 0) {
        return errno_error(err, "write", output->path);
    }
    const int closed = fclose(output->stream);
    output->stream = NULL;
    if (closed != 0 || rename(output->temporary_path, output->path) != 0)
        return errno_error(err, "write", output->path);
    output->temporary_path = NULL;
    return true;
}

bool file_write(const char *path, const void *data, size_t size, Error *err) {
    Arena *arena = arena_new();
    Output *output = output_open(arena, path, err);
    if (output) fwrite(data, 1, size, output->stream);
    const bool ok = output && output_commit(output, err);
    arena_free(arena);
    return ok;
}

static void output_directory_discard(void *resource) {
    const OutputDirectory *output = resource;
    Error ignored;
    path_remove(output->temporary_path, &ignored);
}

OutputDirectory *output_directory_open(Arena *arena, const char *path, Error *err) {
    size_t length = strlen(path);
    while (length > 1 && path[length - 1] == '/') length--;
    OutputDirectory *output = ARENA_NEW(arena, OutputDirectory);
    output->path = arena_strndup(arena, path, length);
    output->temporary_path = arena_printf(arena, "%s.braid-partial", output->path);
    output->replaced_path = arena_printf(arena, "%s.braid-replaced", output->path);
    if (!path_remove(output->temporary_path, err) || !directory_create(output->temporary_path, err)) return NULL;
    arena_defer(arena, output_directory_discard, output);
    return output;
}

static bool tree_sync(Arena *arena, const char *path, Error *err) {
    StringList names;
    bool ok = directory_list(arena, path, &names, err);
    for (int64_t i = 0; ok && i < names.count; i++) {
        const char *inside = path_join(arena, path, names.items[i]);
        if (path_is_directory(inside)) ok = tree_sync(arena, inside, err);
    }
    return ok && directory_sync(path, err);
}

static bool take_name(const OutputDirectory *output, Error *err) {
    if (path_exists(output->path)) {
        if (!path_remove(output->replaced_path, err)) return false;
        if (rename(output->path, output->replaced_path) != 0) return errno_error(err, "replace", output->path);
    }
    return rename(output->temporary_path, output->path) == 0 || errno_error(err, "write", output->path);
}

bool output_directory_commit(OutputDirectory *output, Error *err) {
    Arena *arena = arena_new();
    const bool ok = tree_sync(arena, output->temporary_path, err) && take_name(output, err) &&
                    directory_sync(path_parent(arena, output->path), err) && path_remove(output->replaced_path, err);
    arena_free(arena);
    return ok;
}
