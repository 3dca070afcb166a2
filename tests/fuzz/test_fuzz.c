/* Runs the fuzzers' seeds and past findings in the ordinary build. A file whose name starts with "refused" must be
 * refused, and any other must be read: a seed that is refused early would leave the fuzzer little to work on. */
#include "fuzz/targets.h"
#include "support/check.h"

static void replay_file(Arena *arena, const Target *target, const char *folder, const char *name) {
    const char *path = path_join(arena, folder, name);
    Bytes input;
    Error err;
    assert_ok(file_map(arena, path, &input, &err), &err);
    const bool read = target_run(target, input, temporary_directory(arena), &err);
    if (read == text_starts_with(name, "refused")) fail_msg("%s: %s", path, read ? "it was read" : err.message);
}

static void replay_all(const char *root) {
    Arena *arena = arena_new();
    StringList targets, files;
    Error err;
    assert_ok(directory_list(arena, root, &targets, &err), &err);
    assert_true(targets.count > 0);
    for (int64_t i = 0; i < targets.count; i++) {
        const Target *target = target_named(targets.items[i]);
        const char *folder = path_join(arena, root, targets.items[i]);
        assert_non_null(target);
        assert_ok(directory_list(arena, folder, &files, &err), &err);
        for (int64_t f = 0; f < files.count; f++) replay_file(arena, target, folder, files.items[f]);
    }
    arena_free(arena);
}

static void seeds_are_read(void **state) {
    replay_all("tests/fuzz/seeds");
}

static void findings_stay_mended(void **state) {
    replay_all("tests/fuzz/findings");
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(seeds_are_read), cmocka_unit_test(findings_stay_mended)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
