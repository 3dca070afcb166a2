/* The process's environment variables. */
#pragma once

#include <stdlib.h>

/* NULL if the variable is unset or empty. */
static inline const char *environment_text(const char *name) {
    const char *text = getenv(name);
    return text && *text ? text : NULL;
}
