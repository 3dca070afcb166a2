#include "model/shared_output.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

#include "model/checksums.h"

enum { CHORE_BYTES = 16 << 20 };

struct SharedDirectory {
    Arena *arena;
    Mesh *mesh;
    OutputDirectory *output; /* on rank 0 */
    Worker *worker;
    LIST(SharedTensors *) files; /* that the worker writes */
};

struct SharedTensors {
    Mesh *mesh;
    const char *path;
    Output *output; /* on rank 0 */
    Worker *worker; /* optional; then it alone touches the descriptor and what follows, until it is idle */
    const int64_t *offsets;
    int64_t bytes;
    int descriptor;
    int failure; /* the first errno */
    Checksum checksum;
};

/* Whose `fill` is running. The files that it opens find their worker here. */
static _Thread_local SharedDirectory *filling;

static const char *first_ranks_text(Arena *arena, Group *all, const char *text) {
    size_t size = text ? strlen(text) + 1 : 0;
    host_broadcast(all, &size, sizeof size, 0);
    char *copy = text ? arena_strdup(arena, text) : arena_alloc(arena, size);
    host_broadcast(all, copy, size, 0);
    return copy;
}

static bool fill_directory(SharedDirectory *directory, const char *path, DirectoryFill fill, void *context,
                           Error *err) {
    Mesh *mesh = directory->mesh;
    OutputDirectory *output = mesh->rank == 0 ? output_directory_open(directory->arena, path, err) : NULL;
    directory->output = output;
    if (!on_first_rank(mesh, output != NULL, err)) return false;
    const char *own = output ? output->temporary_path : NULL;
    filling = directory->worker ? directory : NULL;
    const bool ok = fill(context, first_ranks_text(directory->arena, mesh_group(mesh, AXES_ALL), own), err);
    filling = NULL;
    return ok;
}

bool shared_directory_write(Mesh *mesh, const char *path, DirectoryFill fill, void *context, Error *err) {
    SharedDirectory directory = {arena_new(), mesh};
    const bool ok = fill_directory(&directory, path, fill, context, err) &&
                    on_first_rank(mesh, output_directory_commit(directory.output, err), err);
    arena_free(directory.arena);
    return ok;
}

SharedDirectory *shared_directory_start(Arena *arena, Mesh *mesh, const char *path, Worker *worker, DirectoryFill fill,
                                        void *context, Error *err) {
    SharedDirectory *directory = ARENA_NEW(arena, SharedDirectory);
    *directory = (SharedDirectory){arena, mesh, .worker = worker};
    return fill_directory(directory, path, fill, context, err) ? directory : NULL;
}

static bool check_written(const SharedTensors *file, Error *err) {
    errno = file->failure;
    return file->failure == 0 || errno_error(err, "write", file->path);
}

bool shared_directory_join(SharedDirectory *directory, Error *err) {
    Group *all = mesh_group(directory->mesh, AXES_ALL);
    for (int64_t i = 0; i < directory->files.count; i++) {
        if (!host_agree(all, check_written(directory->files.items[i], err), err)) return false;
        checksum_merge(all, &directory->files.items[i]->checksum);
    }
    return true;
}

bool shared_directory_seal(SharedDirectory *directory, Error *err) {
    const int64_t count = directory->files.count;
    KnownChecksum known[count + 1];
    for (int64_t i = 0; i < count; i++) {
        const SharedTensors *file = directory->files.items[i];
        if (!check_written(file, err) || !output_commit(file->output, err)) return false;
        REQUIRE(file->checksum.bytes == file->bytes);
        known[i] = (KnownChecksum){file->path, file->checksum};
    }
    return checksums_write(directory->output->temporary_path, known, count, err) &&
           output_directory_commit(directory->output, err);
}

static void write_bytes(SharedTensors *file, int64_t offset, const char *data, size_t bytes) {
    while (bytes > 0 && file->failure == 0) {
        const ssize_t written = pwrite(file->descriptor, data, bytes, offset);
        if (written < 0 && errno != EINTR) file->failure = errno;
        if (written < 0) continue;
        data += written;
        offset += written;
        bytes -= (size_t)written;
    }
}

static void write_piece(const Chore *chore) {
    SharedTensors *file = chore->context;
    checksum_add(&file->checksum, chore->data, chore->number, file->bytes);
    write_bytes(file, chore->number, chore->data.data, chore->data.size);
}

static void sync_file(const Chore *chore) {
    SharedTensors *file = chore->context;
    if (file->failure == 0 && fsync(file->descriptor) != 0) file->failure = errno;
}

static void put_bytes(SharedTensors *file, int64_t offset, const char *data, size_t bytes) {
    if (!file->worker) write_bytes(file, offset, data, bytes);
    for (int64_t done = 0; file->worker && done < (int64_t)bytes; done += CHORE_BYTES) {
        const Bytes piece = {data + done, (size_t)min_i64(CHORE_BYTES, (int64_t)bytes - done)};
        worker_queue(file->worker, (Chore){write_piece, file, offset + done, piece});
    }
}

void shared_tensors_put(SharedTensors *file, int64_t tensor, size_t offset, const void *data, size_t bytes) {
    put_bytes(file, file->offsets[tensor] + (int64_t)offset, data, bytes);
}

static void close_descriptor(void *resource) {
    const SharedTensors *file = resource;
    if (file->descriptor >= 0) close(file->descriptor);
}

static bool open_descriptor(SharedTensors *file, const char *temporary_path, Error *err) {
    file->descriptor = open(temporary_path, O_WRONLY | O_CLOEXEC);
    return file->descriptor >= 0 ||
           user_error(err,
                      "rank %d cannot open %s, which rank 0 has made: %s.\nSave to a file system that all hosts share.",
                      file->mesh->rank, temporary_path, strerror(errno));
}

SharedTensors *shared_tensors_open(Arena *arena, Mesh *mesh, const char *path, const TensorSet *set, Error *err) {
    Group *all = mesh_group(mesh, AXES_ALL);
    SharedDirectory *directory = filling && filling->mesh->layout.ranks == all->size ? filling : NULL;
    if (directory) arena = directory->arena;
    int64_t *offsets = ARENA_ARRAY(arena, int64_t, set->count);
    SharedTensors *file = ARENA_NEW(arena, SharedTensors);
    *file = (SharedTensors){mesh,
                            arena_strdup(arena, path),
                            mesh->rank == 0 ? output_open(arena, path, err) : NULL,
                            directory ? directory->worker : NULL,
                            offsets,
                            .descriptor = -1};
    if (!on_first_rank(mesh, file->output != NULL, err)) return NULL;
    arena_defer(arena, close_descriptor, file);
    const char *temporary_path = first_ranks_text(arena, all, file->output ? file->output->temporary_path : NULL);
    if (!host_agree(all, open_descriptor(file, temporary_path, err), err)) return NULL;
    if (directory) LIST_PUSH(arena, directory->files, file);

    const Bytes header = safetensors_header(arena, set, offsets);
    file->bytes = (int64_t)header.size;
    for (int64_t i = 0; i < set->count; i++) file->bytes += (int64_t)stored_bytes(&set->items[i]);
    if (mesh->rank == 0) put_bytes(file, 0, header.data, header.size);
    for (int64_t i = mesh->rank; i < set->count; i += all->size) {
        if (set->items[i].data) shared_tensors_put(file, i, 0, set->items[i].data, stored_bytes(&set->items[i]));
    }
    return file;
}

bool shared_tensors_commit(SharedTensors *file, bool ok, Error *err) {
    Group *all = mesh_group(file->mesh, AXES_ALL);
    const Chore sync = {sync_file, file};
    if (file->worker) {
        worker_queue(file->worker, sync);
        return host_agree(all, ok, err);
    }
    sync_file(&sync);
    return host_agree(all, ok && check_written(file, err), err) &&
           on_first_rank(file->mesh, output_commit(file->output, err), err);
}

bool shared_tensors_write(Mesh *mesh, const char *path, const TensorSet *set, TensorProducer produce, void *context,
                          Error *err) {
    Arena *arena = arena_new();
    SharedTensors *file = shared_tensors_open(arena, mesh, path, set, err);
    size_t largest = 0;
    for (int64_t i = 0; i < set->count; i++) {
        if (!set->items[i].data && stored_bytes(&set->items[i]) > largest) largest = stored_bytes(&set->items[i]);
    }
    void *buffer = arena_alloc(arena, largest);
    bool ok = file != NULL;
    for (int64_t i = 0; i < set->count && ok; i++) {
        if (set->items[i].data) continue;
        ok = produce(context, i, buffer, err);
        if (ok && i % mesh->layout.ranks == mesh->rank)
            shared_tensors_put(file, i, 0, buffer, stored_bytes(&set->items[i]));
    }
    ok = file && shared_tensors_commit(file, ok, err);
    arena_free(arena);
    return ok;
}
