/* A function that can fail returns false or NULL and fills an Error. Only cli/ prints it. */
#pragma once

#include "base/common.h"

C_LINKAGE_BEGIN

/* The values are the exit statuses of the command line. */
typedef enum ErrorKind { ERROR_NONE = 0, ERROR_SYSTEM = 1, ERROR_USER = 2 } ErrorKind;

typedef struct Error {
    ErrorKind kind;
    char message[2048];
} Error;

/* The user's flags or files are wrong. Give the place, the cause with its numbers, then "\n" and the mend. */
void error_set(Error *err, ErrorKind kind, const char *format, ...) PRINTF_LIKE(3);

/* Puts "text: " before the message that `err` holds. */
void error_prefix(Error *err, const char *format, ...) PRINTF_LIKE(2);

/* These yield false, so that a function can `return user_error(err, ...)`. */
#define user_error(err, ...) (error_set(err, ERROR_USER, __VA_ARGS__), false)
#define system_error(err, ...) (error_set(err, ERROR_SYSTEM, __VA_ARGS__), false)
#define error_context(err, ...) (error_prefix(err, __VA_ARGS__), false)

/* Reports errno for `action` ("open", "write") on `path`. A missing or forbidden path is the user's error. */
void error_set_errno(Error *err, const char *action, const char *path);
#define errno_error(err, action, path) (error_set_errno(err, action, path), false)

C_LINKAGE_END
