/* Random operands on a device, and the timing of kernels on them. */
#pragma once

#include "base/arena.h"
#include "kernels/kernels.h"

typedef enum Pass { FORWARD, BACKWARD, PASSES } Pass;

typedef struct Cost {
    double seconds;
    double bytes; /* each input, output and gradient, moved once */
    double flops; /* of the plain product or recurrence */
} Cost;

/* One problem being timed. Its device memory belongs to `arena`. */
typedef struct Timing {
    Arena *arena;
    Device *device;
    DType precision;
    bool once;     /* one call of each kernel, for a profiler */
    bool cpu_time; /* the process's CPU time over its threads, for a host that is shared */
    int64_t tokens;
    Borders borders;
    double causal_pairs; /* of tokens, within documents */
    Cost cost[PASSES];
    uint64_t operands;
    Error error; /* after the first, nothing more is allocated or run */
} Timing;

void *timing_allocate(Timing *t, size_t bytes);
void *timing_upload(Timing *t, const void *host, size_t bytes);

/* Uniform in [low, high], and counted in no cost. */
Matrix timing_random(Timing *t, int64_t rows, int64_t cols, DType dtype, float low, float high);
float *timing_floats(Timing *t, int64_t count, float low, float high);

/* Counts a pass's move of `m`, and returns it. */
Matrix timing_moves(Timing *t, Pass pass, Matrix m);

/* These have a row a token, and count their own moves. Both passes read an input. */
Matrix timing_input(Timing *t, int64_t cols, DType dtype, float low, float high);
Matrix timing_activation(Timing *t, int64_t cols); /* an input at the precision, of variance 1 */
Matrix timing_output(Timing *t, int64_t cols, DType dtype);
Matrix timing_gradient(Timing *t, Matrix of);

enum { TIMED_ROUNDS = 5 };

typedef enum Stage { STAGE_NEW, STAGE_MEASURING, STAGE_WARMING, STAGE_CALIBRATING, STAGE_TIMING } Stage;

typedef struct Stopwatch {
    Pass pass;
    Launch launch;
    Stage stage;
    int round, calls, calls_left;
    double start, seconds[TIMED_ROUNDS];
} Stopwatch;

bool timing_advance(Timing *t, Stopwatch *watch, bool kernel_exists);

/* Adds the kernel's time to the pass: the median of some rounds of calls. */
#define TIME(t, which, name, operands)                                                                                 \
    for (Stopwatch watch = {.pass = (which)}; timing_advance(t, &watch, (t)->device->kernels->name != NULL);)          \
    (t)->device->kernels->name(&watch.launch, operands)
