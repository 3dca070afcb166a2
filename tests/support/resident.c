/* build/tests/braid_resident FOLDER: runs one command of braid after another, for tests/resident.py. The linker puts it
 * in main's place. On each byte from FOLDER/socket it runs the words in FOLDER/arguments, and answers with the status.
 * The standard streams are files in FOLDER. */
#include <omp.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "base/file.h"

int braid_main(int count, char **arguments) __asm__("__real_main");
int resident_main(int count, char **arguments) __asm__("__wrap_main");

static int connect_to_tests(const char *folder) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s/socket", folder);
    const int tests = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    REQUIRE(tests >= 0 && connect(tests, (struct sockaddr *)&address, sizeof address) == 0);
    return tests;
}

static int run_command(Arena *arena, const char *folder) {
    REQUIRE(freopen(path_join(arena, folder, "stdin"), "r", stdin));
    REQUIRE(freopen(path_join(arena, folder, "stdout"), "a", stdout));
    REQUIRE(freopen(path_join(arena, folder, "stderr"), "a", stderr));
    setvbuf(stderr, NULL, _IONBF, 0);

    Error err;
    Bytes text; /* each word ends in a zero byte */
    REQUIRE(file_map(arena, path_join(arena, folder, "arguments"), &text, &err));
    char **words = ARENA_ARRAY(arena, char *, text.size + 1);
    int count = 0;
    for (size_t at = 0; at < text.size; at += strlen(text.data + at) + 1) words[count++] = (char *)text.data + at;

    const int status = braid_main(count, words);
    fflush(stdout);
    return status;
}

int resident_main(int count, char **arguments) {
    REQUIRE(count == 2);
    const int tests = connect_to_tests(arguments[1]), threads = omp_get_max_threads();
    for (char byte; read(tests, &byte, 1) == 1;) {
        Arena *arena = arena_new();
        omp_set_num_threads(threads); /* an earlier command may have had --threads */
        byte = (char)run_command(arena, arguments[1]);
        arena_free(arena);
        REQUIRE(write(tests, &byte, 1) == 1);
    }
    return 0;
}
