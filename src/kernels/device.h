/* A place to compute: memory, an in-order queue of work, and a table of kernels. */
#pragma once

#include "base/error.h"
#include "kernels/launch.h"

C_LINKAGE_BEGIN

typedef struct Kernels Kernels;
typedef struct Recording Recording; /* queued work that can be queued again at once */

/* How the CPU makes large products; see kernels/cpu/method.h. */
typedef enum ProductMethod { PRODUCT_PLAIN, PRODUCT_PAIRED, PRODUCT_AMX } ProductMethod;

struct Device {
    const char *kind; /* "cpu", "cuda" or "reference" */
    char description[128];
    const Kernels *kernels;
    bool is_host;          /* its memory is the host's, and its activations are fp32 at every precision */
    bool rows_apart;       /* while set, a host gives each token the same bits, however many others there are */
    int threads;           /* of the host */
    size_t memory_bytes;   /* free when it was opened */
    double peak_flops;     /* dense, for 16-bit operands; 0 if unknown */
    double peak_bandwidth; /* of its memory, in bytes a second; 0 if unknown */

    ProductMethod product_method;

    /* Zeroed and aligned to DEVICE_ALIGNMENT; NULL if there is no room. */
    void *(*allocate)(Device *, size_t bytes);
    void (*release)(Device *, void *memory);

    /* These join the queue. An upload's source may be reused on return; a download has arrived after `wait`. */
    void (*upload)(Device *, void *destination, const void *host, size_t bytes);
    void (*download)(Device *, void *host, const void *source, size_t bytes);
    void (*clear)(Device *, void *memory, size_t bytes);
    void (*copy)(Device *, void *destination, const void *source, size_t bytes);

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

    /* Further queues, numbered from 1, on which exchanges between ranks overlap the kernels of queue 0. NULL on a host.
     * `stream_of` gives a queue's cudaStream_t. After `await`, a queue goes on only once the work before that event's
     * last `signal` is done. Queues and events are made at their first use. */
    void *(*stream_of)(Device *, int queue);
    void (*signal)(Device *, int queue, int event);
    void (*await)(Device *, int queue, int event);

    void (*close)(Device *);
};

typedef struct DeviceRequest {
    int threads;       /* 0: every core that this process may use */
    int rank_in_node;  /* picks the GPU, counting round where there are fewer GPUs than ranks */
    bool measure_only; /* for planning: needs no hardware, and only measuring launches may follow */
} DeviceRequest;

Device *reference_device_open(const DeviceRequest *request, Error *err);
Device *cpu_device_open(const DeviceRequest *request, Error *err);

/* Fails, saying why, if braid was built without CUDA or there is no driver or GPU. */
Device *cuda_device_open(const DeviceRequest *request, Error *err);
bool cuda_device_present(void);

C_LINKAGE_END
