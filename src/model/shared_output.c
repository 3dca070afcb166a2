#include "model/shared_output.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

static const char *first_ranks_text(Arena *arena, Group *all, const char *text) {
    size_t size = text ? strlen(text) + 1 : 0;
    host_broadcast(all, &size, sizeof size, 0);
    char *copy = text ? arena_strdup(arena, text) : arena_alloc(arena, size);
    host_broadcast(all, copy, size, 0);
    return copy;
}

bool shared_directory_write(Mesh *mesh, const char *path, bool (*fill)(void *context, const char *directory, Error *err),
                            void *context, Error *err) {
    Arena *arena = arena_new();
    Group *all = mesh_group(mesh, AXES_ALL);
    OutputDirectory *output = mesh->rank == 0 ? output_directory_open(arena, path, err) : NULL;
    const bool ok = on_first_rank(mesh, output != NULL, err) &&
                    fill(context, first_ranks_text(arena, all, output ? output->temporary_path : NULL), err) &&
                    on_first_rank(mesh, output_directory_commit(output, err), err);
    arena_free(arena);
    return ok;
}

struct SharedTensors {
    Mesh *mesh;
    const char *path;
    Output *output; /* on rank 0 */
    int descriptor;
    const int64_t *offsets;
    int failure; /* the first errno */
};

static void put_bytes(SharedTensors *file, int64_t offset, const char *data, size_t bytes) {
    while (bytes > 0 && file->failure == 0) {
        const ssize_t written = pwrite(file->descriptor, data, bytes, offset);
        if (written < 0 && errno != EINTR) file->failure = errno;
        if (written < 0) continue;
        data += written;
        offset += written;
        bytes -= (size_t)written;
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
           user_error(err, "rank %d cannot open %s, which rank 0 has made: %s.\nSave to a file system that all hosts share.",
                      file->mesh->rank, temporary_path, strerror(errno));
}

SharedTensors *shared_tensors_open(Arena *arena, Mesh *mesh, const char *path, const TensorSet *set, Error *err) {
    Group *all = mesh_group(mesh, AXES_ALL);
    int64_t *offsets = ARENA_ARRAY(arena, int64_t, set->count);
    SharedTensors *file = ARENA_NEW(arena, SharedTensors);
    *file = (SharedTensors){mesh, path, mesh->rank == 0 ? output_open(arena, path, err) : NULL, -1, offsets};
    if (!on_first_rank(mesh, file->output != NULL, err)) return NULL;
    arena_defer(arena, close_descriptor, file);
    const char *temporary_path = first_ranks_text(arena, all, file->output ? file->output->temporary_path : NULL);
    if (!host_agree(all, open_descriptor(file, temporary_path, err), err)) return NULL;

    const Bytes header = safetensors_header(arena, set, offsets);
    if (mesh->rank == 0) put_bytes(file, 0, header.data, header.size);
    for (int64_t i = mesh->rank; i < set->count; i += all->size) {
        if (set->items[i].data) shared_tensors_put(file, i, 0, set->items[i].data, stored_bytes(&set->items[i]));
    }
    return file;
}

bool shared_tensors_commit(SharedTensors *file, bool ok, Error *err) {
    if (file->failure == 0 && fsync(file->descriptor) != 0) file->failure = errno;
    errno = file->failure;
    if (ok && file->failure != 0) ok = errno_error(err, "write", file->path);
    return host_agree(mesh_group(file->mesh, AXES_ALL), ok, err) &&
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
        if (ok && i % mesh->layout.ranks == mesh->rank) shared_tensors_put(file, i, 0, buffer, stored_bytes(&set->items[i]));
    }
    ok = file && shared_tensors_commit(file, ok, err);
    arena_free(arena);
    return ok;
}
