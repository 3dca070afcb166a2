#include "timing.h"

#include <math.h>
#include <stdlib.h>
#include <time.h>

/* An operand repeats a block of random values, which the device copies for itself. The block's length has an odd
 * factor, so that rows of real widths differ. */
enum { BLOCK_ROWS = 64, BLOCK_COLS = 8 * 521, MAX_CALLS = 200 };

static const double round_seconds = 5e-3;

typedef struct Allocation {
    Device *device;
    void *memory;
} Allocation;

static void release_allocation(void *resource) {
    const Allocation *a = resource;
    a->device->release(a->device, a->memory);
}

static bool has_failed(const Timing *t) {
    return t->error.kind != ERROR_NONE;
}

void *timing_allocate(Timing *t, size_t bytes) {
    if (has_failed(t)) return NULL;
    Allocation *a = ARENA_NEW(t->arena, Allocation);
    *a = (Allocation){t->device, t->device->allocate(t->device, bytes + 1)}; /* never empty */
    if (a->memory) {
        arena_defer(t->arena, release_allocation, a);
    } else {
        error_set(&t->error, ERROR_SYSTEM, "the device has no room for %zu more bytes", bytes);
    }
    return a->memory;
}

void *timing_upload(Timing *t, const void *host, size_t bytes) {
    void *memory = timing_allocate(t, bytes);
    if (memory) t->device->upload(t->device, memory, host, bytes);
    return memory;
}

static void copy_matrix(Timing *t, Matrix destination, Matrix source) {
    const Combine copy = {.a = source, .y = destination, .scale = 1};
    Launch launch = {.device = t->device, .measuring = true, .scratch = MEASURING_ADDRESS};
    t->device->kernels->combine(&launch, &copy);
    const size_t bytes = launch.scratch_used;
    launch = (Launch){.device = t->device, .scratch = bytes > 0 ? timing_allocate(t, bytes) : NULL};
    if (!has_failed(t)) t->device->kernels->combine(&launch, &copy);
}

Matrix timing_random(Timing *t, int64_t rows, int64_t cols, DType dtype, float low, float high) {
    const int64_t lines = ceil_div(rows * cols, BLOCK_COLS), first_lines = min_i64(lines, BLOCK_ROWS);
    void *data = timing_allocate(t, (size_t)(lines * BLOCK_COLS) * dtype_size(dtype));
    if (!data) return matrix_dense(NULL, rows, cols, dtype);

    const int64_t count = first_lines * BLOCK_COLS;
    const uint64_t key = t->operands++;
    float *values = ARENA_ARRAY(t->arena, float, count);
    for (int64_t i = 0; i < count; i++) values[i] = low + (high - low) * (float)random_uniform(key, (uint64_t)i);
    void *stored = arena_alloc(t->arena, (size_t)count * dtype_size(dtype));
    floats_to(stored, dtype, values, count);
    t->device->upload(t->device, data, stored, (size_t)count * dtype_size(dtype));

    const Matrix all = matrix_dense(data, lines, BLOCK_COLS, dtype);
    for (int64_t filled = first_lines; filled < lines; filled *= 2) {
        const int64_t more = min_i64(filled, lines - filled);
        copy_matrix(t, matrix_rows(all, filled, more), matrix_rows(all, 0, more));
    }
    return matrix_dense(data, rows, cols, dtype);
}

float *timing_floats(Timing *t, int64_t count, float low, float high) {
    return timing_random(t, 1, count, DTYPE_F32, low, high).data;
}

Matrix timing_moves(Timing *t, Pass pass, Matrix m) {
    t->cost[pass].bytes += (double)(m.rows * m.cols) * (double)dtype_size(m.dtype);
    return m;
}

Matrix timing_input(Timing *t, int64_t cols, DType dtype, float low, float high) {
    const Matrix m = timing_random(t, t->tokens, cols, dtype, low, high);
    return timing_moves(t, BACKWARD, timing_moves(t, FORWARD, m));
}

Matrix timing_activation(Timing *t, int64_t cols) {
    return timing_input(t, cols, t->precision, -sqrtf(3), sqrtf(3));
}

Matrix timing_output(Timing *t, int64_t cols, DType dtype) {
    void *data = timing_allocate(t, (size_t)(t->tokens * cols) * dtype_size(dtype));
    return timing_moves(t, FORWARD, matrix_dense(data, t->tokens, cols, dtype));
}

Matrix timing_gradient(Timing *t, Matrix of) {
    return timing_moves(t, BACKWARD, timing_random(t, of.rows, of.cols, of.dtype, -1, 1));
}

static double now(const Timing *t) {
    return t->cpu_time ? (double)clock() / CLOCKS_PER_SEC / t->device->threads : seconds_now();
}

static int compare_doubles(const void *a, const void *b) {
    const double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

/* Acts on the calls that have just ended, and chooses the next. False after the last. */
static bool next_round(Timing *t, Stopwatch *watch, double seconds_a_call) {
    switch (watch->stage) {
    case STAGE_NEW:
        watch->launch = (Launch){.device = t->device, .measuring = true, .scratch = MEASURING_ADDRESS};
        watch->calls = 1;
        watch->stage = STAGE_MEASURING;
        return true;
    case STAGE_MEASURING:
        watch->launch = (Launch){.device = t->device, .scratch = timing_allocate(t, watch->launch.scratch_used)};
        watch->stage = STAGE_WARMING;
        return true;
    case STAGE_WARMING:
        if (t->once) t->cost[watch->pass].seconds += seconds_a_call;
        watch->stage = STAGE_CALIBRATING;
        return !t->once;
    case STAGE_CALIBRATING:
        watch->calls = (int)fmin(MAX_CALLS, ceil(round_seconds / seconds_a_call));
        watch->stage = STAGE_TIMING;
        return true;
    case STAGE_TIMING: break;
    }
    watch->seconds[watch->round++] = seconds_a_call;
    if (watch->round < TIMED_ROUNDS) return true;
    qsort(watch->seconds, TIMED_ROUNDS, sizeof watch->seconds[0], compare_doubles);
    t->cost[watch->pass].seconds += watch->seconds[TIMED_ROUNDS / 2];
    return false;
}

bool timing_advance(Timing *t, Stopwatch *watch, bool kernel_exists) {
    if (!kernel_exists) error_set(&t->error, ERROR_SYSTEM, "the back end lacks this kernel");
    if (watch->calls_left == 0) {
        if (has_failed(t) || !t->device->wait(t->device, &t->error)) return false;
        const double seconds_a_call = watch->calls > 0 ? (now(t) - watch->start) / watch->calls : 0;
        if (!next_round(t, watch, seconds_a_call)) return false;
        if (has_failed(t) || !t->device->wait(t->device, &t->error)) return false; /* for the clearing of scratch */
        watch->calls_left = watch->calls;
        watch->start = now(t);
    }
    watch->calls_left--;
    watch->launch.scratch_used = 0;
    return true;
}
