#include "support/check.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"

void assert_refused(bool ok, const Error *err, const char *words) {
    if (ok) fail_msg("accepted, but expected an error with \"%s\"", words);
    if (err->kind != ERROR_USER || !strstr(err->message, words)) {
        fail_msg("expected a user's error with \"%s\", found kind %d: %s", words, err->kind, err->message);
    }
}

void assert_near(const char *what, double found, double expected, double tolerance) {
    if (!(fabs(found - expected) <= tolerance)) {
        fail_msg("%s: found %.10g, expected %.10g within %g", what, found, expected, tolerance);
    }
}

static void remove_directory(void *path) {
    Error ignored;
    path_remove(path, &ignored);
}

const char *temporary_directory(Arena *arena) {
    const char *root = getenv("TMPDIR");
    char *path = path_join(arena, root ? root : "/tmp", "braid-test-XXXXXX");
    assert_non_null(mkdtemp(path));
    arena_defer(arena, remove_directory, path);
    return path;
}

void make_file(Arena *arena, const char *path, Bytes content) {
    Error err;
    assert_ok(directory_create(path_parent(arena, path), &err), &err);
    assert_ok(file_write(path, content.data, content.size, &err), &err);
}
