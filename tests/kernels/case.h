/* All the trials of one row on one back end. */
#pragma once

#include "kernels/harness.h"

typedef struct Bench {
    Device *reference;
    Device *device, *second_device; /* on a host the second has more threads; elsewhere it is the first */
    DType precision;
} Bench;

typedef enum Verdict { VERDICT_NONE, VERDICT_PASSED, VERDICT_FAILED, VERDICT_DEVICE_LOST } Verdict;

bool device_is_real_gpu(const Device *device);

/* Prints each failure, after `label`. */
Verdict run_case(const Bench *bench, const Suite *suite, const Case *row, const char *label);
