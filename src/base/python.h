/* The two jobs that Python's libraries do for braid, in a child process: chat templates and Parquet. */
#pragma once

#include "base/child.h"

typedef struct PythonJob {
    const char *script;  /* the path of a .py file from src/: see embedded.h */
    const char *package; /* that it needs */
    const char *purpose; /* for messages: "the chat template" */
    const char *advice;  /* if no interpreter has the package */
} PythonJob;

/* Runs the script, with one optional argument, under the first interpreter that has the package: $BRAID_PYTHON, the
 * one beside the program, that of the checkout's .deps/, python3 on PATH, or the system's. As child_start otherwise. */
Child *python_start(Arena *arena, const PythonJob *job, const char *argument, Error *err);

/* cmake/embed.cmake defines it. Empty in a wheel. */
extern const char checkout_python[];
