#include "base/scratch.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

static void close_stream(void *stream) {
    fclose(stream);
}

static int open_unnamed(Arena *arena, const char *directory) {
    if (!directory) return memfd_create("braid", MFD_CLOEXEC);
    char *path = path_join(arena, directory, ".braid-XXXXXX");
    const int descriptor = mkostemp(path, O_CLOEXEC);
    if (descriptor >= 0) unlink(path);
    return descriptor;
}

FILE *scratch_open(Arena *arena, const char *directory, Error *err) {
    const int descriptor = open_unnamed(arena, directory);
    FILE *stream = descriptor < 0 ? NULL : fdopen(descriptor, "w+b");
    if (!stream) {
        error_set_errno(err, "make a temporary file in", directory ? directory : "memory");
        if (descriptor >= 0) close(descriptor);
        return NULL;
    }
    arena_defer(arena, close_stream, stream);
    return stream;
}

bool scratch_copy(FILE *scratch, FILE *destination) {
    if (ferror(scratch) || fseek(scratch, 0, SEEK_SET) != 0) return false;
    char block[1 << 16];
    while (!feof(scratch) && !ferror(scratch)) fwrite(block, 1, fread(block, 1, sizeof block, scratch), destination);
    return !ferror(scratch) && !ferror(destination);
}

static void unmap(void *mapping) {
    const Bytes *bytes = mapping;
    munmap((void *)bytes->data, bytes->size);
}

bool scratch_map(Arena *arena, FILE *scratch, Bytes *bytes) {
    if (ferror(scratch) || fseek(scratch, 0, SEEK_END) != 0) return false;
    const size_t size = (size_t)ftello(scratch);
    void *data = mmap(NULL, size, PROT_READ, MAP_PRIVATE, fileno(scratch), 0);
    if (data == MAP_FAILED) return false;
    *bytes = (Bytes){data, size};
    arena_defer(arena, unmap, arena_copy(arena, bytes, sizeof *bytes));
    return true;
}
