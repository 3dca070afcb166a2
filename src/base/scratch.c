#include "base/scratch.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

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
    return file_owned(arena, stream);
}

bool scratch_copy(FILE *scratch, FILE *destination) {
    if (ferror(scratch) || fseek(scratch, 0, SEEK_SET) != 0) return false;
    char block[1 << 16];
    while (!feof(scratch) && !ferror(scratch)) fwrite(block, 1, fread(block, 1, sizeof block, scratch), destination);
    return !ferror(scratch) && !ferror(destination);
}

bool scratch_map(Arena *arena, FILE *scratch, Bytes *bytes) {
    if (ferror(scratch) || fseek(scratch, 0, SEEK_END) != 0) return false;
    return descriptor_map(arena, fileno(scratch), (size_t)ftello(scratch), bytes);
}
