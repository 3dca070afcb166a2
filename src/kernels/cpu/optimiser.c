#include "kernels/cpu/cpu.h"

enum {
    RUN = 2048,         /* elements that stay in the first cache from one stage to the next */
    CHAINS = 2 * LANES, /* independent sums: four vectors of doubles */
};

static Work work_on_runs(int64_t count) {
    Work work = work_on_rows(ceil_div(count, RUN), RUN);
    work.items = count;
    work.items_per_task *= RUN;
    return work;
}

typedef struct PartialSquares {
    const float *x;
    double *parts; /* one a task */
} PartialSquares;

/* In double, so that a gradient under a large loss scale does not overflow when squared. */
static void square_part(const void *arguments, const Task *task) {
    const PartialSquares *job = arguments;
    const float *x = job->x + task->first;
    const int64_t count = task->end - task->first;
    double sums[CHAINS] = {0}, total = 0;
    int64_t j = 0;
    for (; j + CHAINS <= count; j += CHAINS) {
#pragma GCC unroll 64
        for (int i = 0; i < CHAINS; i++) sums[i] += (double)x[j + i] * x[j + i];
    }
    for (; j < count; j++) total += (double)x[j] * x[j];
    for (int i = 0; i < CHAINS; i++) total += sums[i];
    job->parts[task->index] = total;
}

void cpu_sum_squares(Launch *launch, const SumSquares *op) {
    const Work work = work_on_runs(op->count);
    const int64_t tasks = ceil_div(work.items, work.items_per_task);
    const PartialSquares job = {op->x, scratch_take(launch, (size_t)tasks * sizeof(double))};
    if (launch->measuring) return;
    run_tasks(launch, work, square_part, &job);
    for (int64_t i = 0; i < tasks; i++) *op->total += job.parts[i];
}

static void refresh_working_copy(WorkingCopy working, const float *master, int64_t first, int64_t end) {
    if (!working.data) return;
    if (working.dtype != DTYPE_F32) {
        floats_to((uint16_t *)working.data + first, working.dtype, master + first, end - first);
        return;
    }
    float *copy = working.data;
    for (int64_t j = first; j < end; j++) copy[j] = round_to_dtype(master[j], working.precision);
}

static void cast_part(const void *arguments, const Task *task) {
    const CastWeights *op = arguments;
    refresh_working_copy(op->working, op->master, task->first, task->end);
}

void cpu_cast_weights(Launch *launch, const CastWeights *op) {
    run_tasks(launch, work_on_runs(op->count), cast_part, op);
}

static void update_run(AdamW op, float gradient_factor, int64_t first, int64_t end) {
    const UpdateScalars s = *op.scalars;
    const float retained = op.decays ? (float)(1 - (double)s.learning_rate * s.weight_decay) : 1;
    const float step = s.learning_rate / s.first_correction, root_correction = 1 / sqrtf(s.second_correction);
    for (int64_t j = first; j < end; j += LANES) {
        const int64_t left = end - j;
        const Vec g = vec_load_part(op.gradient + j, left) * gradient_factor;
        const Vec m = op.beta1 * vec_load_part(op.m + j, left) + op.beta1_complement * g;
        const Vec v = op.beta2 * vec_load_part(op.v + j, left) + op.beta2_complement * g * g;
        const Vec change = step * m / (vec_sqrt(v) * root_correction + op.eps);
        vec_store_part(op.m + j, m, left);
        vec_store_part(op.v + j, v, left);
        vec_store_part(op.master + j, vec_load_part(op.master + j, left) * retained - change, left);
    }
}

static void update_part(const void *arguments, const Task *task) {
    const AdamW *op = arguments;
    const UpdateScalars *s = op->scalars;
    const double norm = s->gradient_scale * sqrt(s->gradient_squares);
    const double clip = s->max_norm > 0 ? fmin(1, s->max_norm / (norm + 1e-6)) : 1;
    for (int64_t first = task->first; first < task->end; first += RUN) {
        const int64_t end = min_i64(task->end, first + RUN);
        if (isfinite(norm)) {
            update_run(*op, (float)(s->gradient_scale * clip), first, end);
            refresh_working_copy(op->working, op->master, first, end);
        }
        row_clear(op->gradient + first, end - first);
    }
}

void cpu_adamw(Launch *launch, const AdamW *op) {
    run_tasks(launch, work_on_runs(op->count), update_part, op);
}
