/* Device memory that outlives one run of a graph and is not a parameter: tables of constants, caches, statistics.
 * A buffer is found by its name and size, so the graphs of a model share it. */
#pragma once

#include "base/arena.h"
#include "base/dtype.h"
#include "kernels/device.h"

typedef struct Buffer Buffer;

/* Writes a buffer's first contents into host memory. */
typedef void (*BufferFill)(const Buffer *buffer, void *host);

struct Buffer {
    const char *name;
    size_t bytes;
    DType dtype;
    BufferFill fill;     /* NULL: it starts as zeros */
    const void *context; /* for `fill`; it must live as long as the store */
    void *memory;        /* NULL until a program that uses it is loaded */
    void *statistic;     /* if it is one: the host's copy of its value at the end of the last step */
    const void *restart; /* what a statistic is when a step starts, on the host; NULL: zeros */
    bool is_cache;       /* it has an equal part for each slot of a generation */
};

typedef struct BufferStore {
    Arena *arena;
    Device *device;
    LIST(Buffer *) list;
} BufferStore;

/* The store's device memory is released with `arena`. */
BufferStore *buffers_new(Arena *arena, Device *device);

/* Returns the buffer of that name and size, declaring it the first time. */
Buffer *buffers_declare(BufferStore *store, const char *name, size_t bytes);

/* Does nothing if the buffer has its memory already. */
bool buffer_allocate(BufferStore *store, Buffer *buffer, Error *err);

/* Unload the programs that use caches first. */
void buffers_release_caches(BufferStore *store);

/* Queues the copy of every statistic to the host, and then its return to its start. */
void buffers_collect_statistics(BufferStore *store);

/* The host's copy, after the device's `wait`; NULL if there is no statistic of that name. */
const void *buffers_statistic(const BufferStore *store, const char *name);
