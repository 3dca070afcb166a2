#include "base/common.h"

#include <stdio.h>
#include <stdlib.h>
#include <time.h>

void requirement_failed(const char *condition, const char *file, int line) {
    fprintf(stderr, "braid: internal error at %s:%d: %s\n", file, line, condition);
    abort();
}

double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}
