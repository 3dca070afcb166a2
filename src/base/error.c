#include "base/error.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

void error_set(Error *err, ErrorKind kind, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(err->message, sizeof err->message, format, arguments);
    va_end(arguments);
    err->kind = kind;
}

void error_prefix(Error *err, const char *format, ...) {
    const Error cause = *err;
    char place[sizeof err->message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(place, sizeof place, format, arguments);
    va_end(arguments);
    error_set(err, cause.kind, "%s: %s", place, cause.message);
}

void error_set_errno(Error *err, const char *action, const char *path) {
    const int code = errno;
    const bool wrong_path = code == ENOENT || code == EACCES || code == ENOTDIR || code == EISDIR || code == EROFS ||
                            code == EEXIST || code == ELOOP || code == ENAMETOOLONG;
    error_set(err, wrong_path ? ERROR_USER : ERROR_SYSTEM, "cannot %s %s: %s.", action, path, strerror(code));
}
