#include "base/python.h"

#include <stdlib.h>
#include <string.h>

#include "base/embedded.h"

enum { SECONDS_TO_START = 120 };

/* The working directory leaves the path first: the files that lie there are data. The script then reads its own
 * argument as sys.argv[1]. */
static const char launcher[] = "import sys\n"
                               "sys.path[:] = [folder for folder in sys.path if folder]\n"
                               "package, script = sys.argv.pop(1), sys.argv.pop(1)\n"
                               "try:\n"
                               "    __import__(package)\n"
                               "except ImportError:\n"
                               "    sys.exit()\n"
                               "print('ready', flush=True)\n"
                               "exec(script)\n";

/* pip puts the command beside the interpreter that it installed the dependencies for. */
static const char *interpreter_beside_program(Arena *arena) {
    char *program = realpath("/proc/self/exe", NULL);
    const char *path = program ? path_join(arena, path_parent(arena, program), "python3") : NULL;
    free(program);
    return path;
}

static Child *try_interpreter(Arena *arena, const char *interpreter, const PythonJob *job, const char *argument) {
    const char *const arguments[] = {interpreter, "-c", launcher, job->package, embedded_text(job->script),
                                     argument,    NULL};
    Arena *own = arena_new();
    Error ignored;
    Bytes line;
    Child *child = child_start(own, job->purpose, arguments, NULL, &ignored);
    while (child && child_receive(child, SECONDS_TO_START, &line, &ignored)) {
        if (strcmp(line.data, "ready") != 0) continue; /* a site's start-up files may print */
        arena_own(arena, own);
        return child;
    }
    arena_free(own);
    return NULL;
}

Child *python_start(Arena *arena, const PythonJob *job, const char *argument, Error *err) {
    const char *const interpreters[] = {getenv("BRAID_PYTHON"), interpreter_beside_program(arena), checkout_python,
                                        "python3", "/usr/bin/python3"};
    for (size_t i = 0; i < COUNT(interpreters); i++) {
        Child *child =
            interpreters[i] && *interpreters[i] ? try_interpreter(arena, interpreters[i], job, argument) : NULL;
        if (child) return child;
    }
    error_set(err, ERROR_USER, "%s needs the Python package %s, and no python3 here has it.\n%s", job->purpose,
              job->package, job->advice);
    return NULL;
}
