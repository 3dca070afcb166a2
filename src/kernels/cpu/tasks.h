/* How every CPU kernel uses its threads. Work is cut into tasks, which any thread may take in any order; so long as
 * the cut depends on the operands alone, the number of threads changes no bit. Denormals are flushed inside a task. */
#pragma once

#include "kernels/device.h"

enum { WORK_SUMS = 2 };

/* A sum over all items, such as a parameter's gradient. Each task fills a part, and the parts are added in order. */
typedef struct WorkSum {
    float *total; /* added to; NULL: the parts are dropped */
    int64_t count;
} WorkSum;

typedef struct Work {
    int64_t items;
    int64_t items_per_task; /* 0: one */
    int64_t workspace;      /* floats for each thread */
    WorkSum sums[WORK_SUMS];
} Work;

typedef struct Task {
    int64_t index;
    int64_t first, end;     /* its items */
    float *workspace;       /* aligned to DEVICE_ALIGNMENT, and not initialised */
    float *sums[WORK_SUMS]; /* its parts, which start at 0 */
} Task;

typedef void (*TaskFunction)(const void *arguments, const Task *task);

/* Takes scratch for the workspaces and sums and then, unless measuring, runs every task. Without sums the scratch
 * does not depend on `items`. */
void run_tasks(Launch *launch, Work work, TaskFunction function, const void *arguments);

/* Rows in blocks that are worth a thread's time, and few enough that their sums are cheap. */
Work work_on_rows(int64_t rows, int64_t cols);

static inline float *scratch_floats(Launch *launch, int64_t count) {
    return scratch_take(launch, (size_t)count * sizeof(float));
}
