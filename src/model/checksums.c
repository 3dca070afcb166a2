#include "model/checksums.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>

#include "base/json.h"
#include "base/log.h"

enum { CHECKSUMS_VERSION = 1, BLOCK_BYTES = 4 << 20 };

void checksum_add(Checksum *sum, Bytes piece, int64_t offset, int64_t file_bytes) {
    const uLong crc = crc32_z(0, (const Bytef *)piece.data, piece.size);
    sum->crc ^= (uint32_t)crc32_combine(crc, 0, file_bytes - offset - (int64_t)piece.size);
    sum->bytes += (int64_t)piece.size;
}

void checksum_merge(Group *group, Checksum *sum) {
    Checksum all[group->size];
    host_gather(group, all, sum, sizeof *sum);
    *sum = (Checksum){0};
    for (int r = 0; r < group->size; r++) {
        sum->crc ^= all[r].crc;
        sum->bytes += all[r].bytes;
    }
}

/* Returns an errno. A mapping would turn a bad sector into a crash. */
static int read_exactly(int descriptor, void *buffer, int64_t offset, size_t bytes) {
    for (size_t done = 0; done < bytes;) {
        const ssize_t size = pread(descriptor, (char *)buffer + done, bytes - done, offset + (int64_t)done);
        if (size == 0 || (size < 0 && errno != EINTR)) return size == 0 ? EIO : errno;
        if (size > 0) done += (size_t)size;
    }
    return 0;
}

/* Of every `stride`-th block, from the `first`, among a file's leading `bytes`. Returns an errno. */
static int sum_blocks(int descriptor, int64_t bytes, int first, int stride, Checksum *sum) {
    const int64_t blocks = ceil_div(bytes, BLOCK_BYTES);
    int failure = 0;
    uint32_t crc = 0;
    int64_t read = 0;
#pragma omp parallel for if (blocks > stride) reduction(^ : crc) reduction(+ : read) reduction(max : failure)
    for (int64_t block = first; block < blocks; block += stride) {
        const size_t size = (size_t)min_i64(BLOCK_BYTES, bytes - block * BLOCK_BYTES);
        char *buffer = malloc(size);
        Checksum own = {0};
        const int problem = buffer ? read_exactly(descriptor, buffer, block * BLOCK_BYTES, size) : ENOMEM;
        if (problem > failure) failure = problem;
        if (problem == 0) checksum_add(&own, (Bytes){buffer, size}, block * BLOCK_BYTES, bytes);
        free(buffer);
        crc ^= own.crc;
        read += own.bytes;
    }
    *sum = (Checksum){read, crc};
    return failure;
}

typedef struct Reading {
    Checksum sum;
    Checksum header; /* of a safetensors file; no bytes if it has none */
} Reading;

static bool holds_tensors(const char *name) {
    return text_ends_with(name, ".safetensors");
}

static Checksum sum_header(int descriptor, int64_t file_bytes) {
    enum { MOST_BYTES = 100 * 1000 * 1000 };
    uint64_t length = 0;
    Checksum sum = {0};
    const bool fits = read_exactly(descriptor, &length, 0, sizeof length) == 0 && length > 0 && length <= MOST_BYTES &&
                      (int64_t)(sizeof length + length) <= file_bytes;
    return fits && sum_blocks(descriptor, (int64_t)(sizeof length + length), 0, 1, &sum) == 0 ? sum : (Checksum){0};
}

/* Takes this rank's share of the blocks, or with no `ranks` none. */
static bool read_file(const char *path, int rank, int ranks, Reading *reading, Error *err) {
    *reading = (Reading){0};
    const int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    struct stat status = {0};
    int failure = descriptor < 0 || fstat(descriptor, &status) != 0 ? errno : 0;
    if (failure == 0 && ranks > 0) failure = sum_blocks(descriptor, status.st_size, rank, ranks, &reading->sum);
    if (failure == 0 && holds_tensors(path)) reading->header = sum_header(descriptor, status.st_size);
    if (descriptor >= 0) close(descriptor);
    if (failure == 0) return true;
    const bool damaged = failure == ENOENT || failure == ENOTDIR || failure == EISDIR || failure == EIO;
    error_set(err, damaged ? ERROR_USER : ERROR_SYSTEM, "cannot read %s: %s.", path, strerror(failure));
    return false;
}

static const char *crc_text(Arena *arena, Checksum sum) {
    return arena_printf(arena, "%08x", (unsigned)sum.crc);
}

typedef struct Listing {
    Arena *arena;
    const KnownChecksum *known;
    int64_t known_count;
    Json *files;
} Listing;

static bool list_file(const Listing *listing, const char *path, const char *name, Error *err) {
    const Checksum *known = NULL;
    for (int64_t i = 0; i < listing->known_count; i++) {
        if (strcmp(listing->known[i].path, path) == 0) known = &listing->known[i].sum;
    }
    Reading reading;
    if (!read_file(path, 0, known ? 0 : 1, &reading, err)) return false;
    const Checksum sum = known ? *known : reading.sum;
    Json *entry = json_object_new_object();
    json_set_int(entry, "bytes", sum.bytes);
    json_set_text(entry, "crc32", crc_text(listing->arena, sum));
    if (holds_tensors(name)) json_set_text(entry, "header_crc32", crc_text(listing->arena, reading.header));
    json_object_object_add(listing->files, name, entry);
    return true;
}

static bool list_directory(const Listing *listing, const char *directory, const char *prefix, Error *err) {
    Arena *arena = listing->arena;
    StringList names;
    bool ok = directory_list(arena, directory, &names, err);
    for (int64_t i = 0; ok && i < names.count; i++) {
        const char *path = path_join(arena, directory, names.items[i]);
        const char *name = arena_printf(arena, "%s%s", prefix, names.items[i]);
        ok = path_is_directory(path) ? list_directory(listing, path, arena_printf(arena, "%s/", name), err)
                                     : list_file(listing, path, name, err);
    }
    return ok;
}

bool checksums_write(const char *directory, const KnownChecksum *known, int64_t count, Error *err) {
    Arena *arena = arena_new();
    const Listing listing = {arena, known, count, json_object_new_object()};
    Json *list = json_owned(arena, json_object_new_object());
    json_set_int(list, "format_version", CHECKSUMS_VERSION);
    json_object_object_add(list, "files", listing.files);
    const bool ok = list_directory(&listing, directory, "", err) &&
                    json_write_file(path_join(arena, directory, CHECKSUMS_FILE), list, err);
    arena_free(arena);
    return ok;
}

static bool is_sound_entry(const char *name, const Json *entry) {
    int64_t bytes;
    return name[0] != '/' && !text_starts_with(name, "../") && !strstr(name, "/../") &&
           json_as_int(json_get(entry, "bytes"), &bytes) && json_get_string(entry, "crc32");
}

static bool read_list(Arena *arena, const char *path, Json **files, Error *err) {
    const Json *list = json_read_object(arena, path, err);
    if (!list) return false;
    int64_t version = 0;
    json_as_int(json_get(list, "format_version"), &version);
    if (version > CHECKSUMS_VERSION) {
        return system_error(err, "%s has format_version %lld, and this braid reads up to %d.\nUse a newer braid.", path,
                            (long long)version, CHECKSUMS_VERSION);
    }
    *files = json_get(list, "files");
    if (version < 1 || !json_object_is_type(*files, json_type_object) || json_object_object_length(*files) == 0)
        return user_error(err, "%s lacks its format_version or its files.", path);
    json_object_object_foreach(*files, name, entry) {
        if (!is_sound_entry(name, entry)) return user_error(err, "%s: the entry of %.200s is not valid.", path, name);
    }
    return true;
}

/* Damage leaves the header as it was, or makes the file unreadable. Other programs lay a header out otherwise. */
static bool was_edited(Arena *arena, const Json *entry, const Reading *reading) {
    const char *header = json_get_string(entry, "header_crc32");
    return !header || (reading->header.bytes > 0 && strcmp(header, crc_text(arena, reading->header)) != 0);
}

static bool verify_file(Arena *arena, Group *all, const char *path, const Json *entry, bool allows_edits, Error *err) {
    Reading reading;
    if (!host_agree(all, read_file(path, all->rank, all->size, &reading, err), err)) {
        if (!allows_edits || holds_tensors(path)) return false;
        log_warning("%s", err->message);
        return true;
    }
    checksum_merge(all, &reading.sum);
    const int64_t bytes = json_object_get_int64(json_get(entry, "bytes"));
    const char *saved = json_get_string(entry, "crc32"), *found = crc_text(arena, reading.sum);
    if (reading.sum.bytes == bytes && strcmp(found, saved) == 0) return true;
    if (allows_edits && was_edited(arena, entry, &reading)) {
        log_warning("%s has been changed since braid saved it.", path);
        return true;
    }
    if (reading.sum.bytes != bytes) {
        return user_error(err, "%s has %lld bytes, but was saved with %lld.", path, (long long)reading.sum.bytes,
                          (long long)bytes);
    }
    return user_error(err, "%s has the checksum %s, but was saved with %.8s.", path, found, saved);
}

static bool is_part_of_model(const char *name) {
    return !text_ends_with(name, "_moment.safetensors") && strcmp(name, "trainer.json") != 0 &&
           !text_starts_with(name, "reference/");
}

static bool verify_files(Arena *arena, Group *all, const char *directory, bool model_only, Error *err) {
    const char *path = path_join(arena, directory, CHECKSUMS_FILE);
    Json *files = NULL;
    if (!path_exists(path)) return true;
    if (!host_agree(all, read_list(arena, path, &files, err), err)) return false;
    json_object_object_foreach(files, name, entry) {
        if (model_only && !is_part_of_model(name)) continue;
        if (!verify_file(arena, all, path_join(arena, directory, name), entry, model_only, err)) return false;
    }
    return true;
}

static bool verify(Group *all, const char *directory, bool model_only, Error *err) {
    Arena *arena = arena_new();
    const bool ok = verify_files(arena, all, directory, model_only, err);
    arena_free(arena);
    return ok;
}

bool checksums_verify(Group *all, const char *directory, Error *err) {
    return verify(all, directory, false, err);
}

bool checksums_verify_model(Group *all, const char *directory, Error *err) {
    if (verify(all, directory, true, err)) return true;
    if (err->kind != ERROR_USER) return false;
    const Error cause = *err;
    return user_error(err,
                      "%s is damaged: %s\nName an earlier checkpoint. If you changed it on purpose, remove its %s.",
                      directory, cause.message, CHECKSUMS_FILE);
}
