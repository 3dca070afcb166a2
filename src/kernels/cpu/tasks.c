#include "kernels/cpu/tasks.h"

#include <omp.h>
#include <stdatomic.h>
#include <string.h>

enum {
    MOST_ROW_BLOCKS = 64,
    LEAST_BLOCK_FLOATS = 8192,
    ALIGNED_FLOATS = DEVICE_ALIGNMENT / sizeof(float),
    SUM_SLICE = 256,
};

/* Decays make denormals all the time, and arithmetic on one can cost a hundred cycles. */
#if defined(__x86_64__)
enum { FLUSH_DENORMALS = 0x8040 }; /* FTZ and DAZ of MXCSR */

static uint64_t float_mode(void) {
    return __builtin_ia32_stmxcsr();
}

static void set_float_mode(uint64_t mode) {
    __builtin_ia32_ldmxcsr((unsigned)mode);
}
#elif defined(__aarch64__)
enum { FLUSH_DENORMALS = 1 << 24 }; /* FZ of FPCR */

static uint64_t float_mode(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}

static void set_float_mode(uint64_t mode) {
    __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory");
}
#else
#error "braid's CPU kernels need x86-64 or AArch64"
#endif

typedef struct Run {
    Work work;
    TaskFunction function;
    const void *arguments;
    int64_t tasks;
    float *workspaces;
    float *parts[WORK_SUMS]; /* [tasks, part_stride] */
    atomic_int_fast64_t next_task;
} Run;

static int64_t part_stride(WorkSum sum) {
    return round_up(sum.count, ALIGNED_FLOATS);
}

static void run_task(const Run *run, int64_t index) {
    const Work *work = &run->work;
    Task task = {.index = index,
                 .first = index * work->items_per_task,
                 .end = min_i64(work->items, (index + 1) * work->items_per_task),
                 .workspace = run->workspaces + omp_get_thread_num() * work->workspace};
    for (int s = 0; s < WORK_SUMS; s++) {
        if (work->sums[s].count == 0) continue;
        task.sums[s] = run->parts[s] + index * part_stride(work->sums[s]);
        memset(task.sums[s], 0, (size_t)part_stride(work->sums[s]) * sizeof(float));
    }
    run->function(run->arguments, &task);
}

/* Every thread of the team calls this. */
static void add_parts(WorkSum sum, float *parts, int64_t tasks) {
#pragma omp barrier
#pragma omp for schedule(static) nowait
    for (int64_t first = 0; first < sum.count; first += SUM_SLICE) {
        const int64_t end = min_i64(sum.count, first + SUM_SLICE);
        for (int64_t task = 1; task < tasks; task++) {
            const float *part = parts + task * part_stride(sum);
#pragma omp simd
            for (int64_t j = first; j < end; j++) parts[j] += part[j];
        }
        for (int64_t j = first; j < end; j++) sum.total[j] += parts[j];
    }
}

static void run_thread(Run *run) {
    const uint64_t callers_mode = float_mode();
    set_float_mode(callers_mode | FLUSH_DENORMALS);
    for (int64_t index = run->next_task++; index < run->tasks; index = run->next_task++) run_task(run, index);
    for (int s = 0; s < WORK_SUMS; s++) {
        if (run->work.sums[s].total) add_parts(run->work.sums[s], run->parts[s], run->tasks);
    }
    set_float_mode(callers_mode);
}

void run_tasks(Launch *launch, Work work, TaskFunction function, const void *arguments) {
    const int threads = launch->device->threads;
    work.items_per_task = max_i64(1, work.items_per_task);
    work.workspace = round_up(work.workspace, ALIGNED_FLOATS);
    Run run = {work, function, arguments, .tasks = ceil_div(work.items, work.items_per_task)};
    run.workspaces = scratch_floats(launch, threads * work.workspace);
    for (int s = 0; s < WORK_SUMS; s++) run.parts[s] = scratch_floats(launch, run.tasks * part_stride(work.sums[s]));
    if (launch->measuring || run.tasks == 0) return;

        /* The team is whole or absent: OpenMP ends and starts threads when its size changes. */
#pragma omp parallel num_threads(threads) if (run.tasks > 1)
    run_thread(&run);
}

Work work_on_rows(int64_t rows, int64_t cols) {
    const int64_t least_rows = ceil_div(LEAST_BLOCK_FLOATS, max_i64(1, cols));
    return (Work){.items = rows, .items_per_task = max_i64(least_rows, ceil_div(rows, MOST_ROW_BLOCKS))};
}
