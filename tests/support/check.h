/* cmocka, and the checks that it lacks. Tests run in the repository's root. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "base/arena.h"
#include "base/bytes.h"
#include "base/error.h"

/* Fails with the error's message unless `ok`. */
#define assert_ok(ok, err)                                                                                             \
    do {                                                                                                               \
        if (!(ok)) fail_msg("%s", (err)->message);                                                                     \
    } while (0)

/* Fails unless the call failed with a user's error whose message contains `words`. */
void assert_refused(bool ok, const Error *err, const char *words);

/* Fails on NaN, which cmocka's own assert_float_equal lets through. */
void assert_near(const char *what, double found, double expected, double tolerance);

/* A new empty directory, removed with all in it when `arena` is freed. */
const char *temporary_directory(Arena *arena);

/* Writes a file, and makes the folders that lead to it. */
void make_file(Arena *arena, const char *path, Bytes content);
