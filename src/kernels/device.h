/* A place to compute: memory, an in-order queue of work, and a table of kernels. */
#pragma once

#include "base/error.h"

C_LINKAGE_BEGIN

typedef struct Kernels Kernels;
typedef struct Device Device;
typedef struct Recording Recording; /* queued work that can be queued again at once */

enum { DEVICE_ALIGNMENT = 256 };

struct Device {
    const char *kind; /* "cpu", "cuda" or "reference" */
    char description[128];
    const Kernels *kernels;
    bool is_host;          /* its memory is the host's, and its activations are fp32 at every precision */
    int threads;           /* of the host */
    size_t memory_bytes;   /* free when it was opened */
    double peak_flops;     /* dense, for 16-bit operands; 0 if unknown */
    double peak_bandwidth; /* of its memory, in bytes a second; 0 if unknown */

    /* Zeroed and aligned to DEVICE_ALIGNMENT; NULL if there is no room. */
    void *(*allocate)(Device *, size_t bytes);
    void (*release)(Device *, void *memory);

    /* These join the queue. An upload's source may be reused on return; a download has arrived after `wait`. */
    void (*upload)(Device *, void *destination, const void *host, size_t bytes);
    void (*download)(Device *, void *host, const void *source, size_t bytes);
    void (*clear)(Device *, void *memory, size_t bytes);

    /* Blocks until the queue is empty. Reports the first failure of anything queued. */
    bool (*wait)(Device *, Error *err);

    /* Kernels and clears between `record` and `finish_recording` are kept, not run. NULL on a host. */
    void (*record)(Device *);
    Recording *(*finish_recording)(Device *); /* NULL after a failure, which `wait` reports */
    void (*replay)(Device *, Recording *);
    void (*release_recording)(Device *, Recording *);

    /* Queues a reading of the clock into place `mark`, from 0; after `wait`, gives the time between two. NULL on a
     * host. */
    void (*mark_time)(Device *, int64_t mark);
    double (*seconds_between)(Device *, int64_t first, int64_t last);

    void (*close)(Device *);
};

typedef struct DeviceRequest {
    int threads;       /* 0: every core that this process may use */
    bool measure_only; /* for planning: needs no hardware, and only measuring launches may follow */
} DeviceRequest;

Device *reference_device_open(const DeviceRequest *request, Error *err);
Device *cpu_device_open(const DeviceRequest *request, Error *err);

/* Fails, saying why, if braid was built without CUDA or there is no driver or GPU. */
Device *cuda_device_open(const DeviceRequest *request, Error *err);
bool cuda_device_present(void);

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
