/* A thread that does chores in the order in which one other thread queues them, holding a bounded number of bytes. */
#pragma once

#include "base/file.h"

typedef struct Worker Worker;

typedef struct Chore {
    void (*run)(const struct Chore *chore);
    void *context;
    int64_t number; /* for `run` to interpret */
    Bytes data;     /* copied when the chore is queued */
} Chore;

/* Freeing `arena` waits for the chores that are left. */
Worker *worker_new(Arena *arena, size_t most_bytes, Error *err);

/* Waits until the chore fits within the worker's bytes, or is the only one. */
void worker_queue(Worker *worker, Chore chore);

/* Once the worker is seen idle, or has been waited for, all that its chores wrote can be read. */
bool worker_is_idle(Worker *worker);
void worker_wait(Worker *worker);
