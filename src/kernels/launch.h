/* All that a GPU kernel sees of the device that it runs on. It stands apart from device.h, and each kernel includes
 * only its own operands, because CUDA compiles slowly. */
#pragma once

#include "base/common.h"

C_LINKAGE_BEGIN

typedef struct Device Device;

enum { DEVICE_ALIGNMENT = 256 };

/* One call of a kernel. The planner first makes the same call with `measuring` set, to learn how much scratch memory
 * it takes. Operands then have their real shapes and alignments, but point nowhere: the kernel takes its scratch
 * and returns. */
typedef struct Launch {
    Device *device;
    bool measuring;
    char *scratch;
    size_t scratch_used;
} Launch;

/* Uninitialised memory, aligned to DEVICE_ALIGNMENT, that is the kernel's until its work is done. */
static inline void *scratch_take(Launch *launch, size_t bytes) {
    char *start = launch->scratch + launch->scratch_used;
    launch->scratch_used += (size_t)round_up((int64_t)bytes, DEVICE_ALIGNMENT);
    return start;
}

/* What operands and scratch point at while measuring: aligned and not NULL. */
#define MEASURING_ADDRESS ((char *)(uintptr_t)DEVICE_ALIGNMENT) /* NOLINT(performance-no-int-to-ptr) */

C_LINKAGE_END
