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

static void draw_part(const void *arguments, const Task *task) {
    const DrawWeights *op = arguments;
    float *values = op->weights.master ? op->weights.master : op->weights.working.data;
    for (int64_t i = task->first; i < task->end; i++) values[i] = drawn_weight(op, i);
    refresh_working_copy(op->weights.working, values, task->first, task->end);
}

void cpu_draw_weights(Launch *launch, const DrawWeights *op) {
    REQUIRE(op->weights.master || op->weights.working.dtype == DTYPE_F32); /* the values are drawn into one of them */
    run_tasks(launch, work_on_runs(op->weights.count), draw_part, op);
}

/* An Update's numbers. Nothing overflows fp16 on a host, so a loss scale rises until its inverse would be a denormal,
 * which tasks flush. Hence the gradient's factor is applied in two parts, of which one is a power of two. */
typedef struct Factors {
    float gradient[2], rate, retained;
} Factors;

static Factors factors_of(const Update *update) {
    const double factor = update_gradient_factor(update);
    const float rate = update->scalars->learning_rates[update->rate_group];
    int exponent;
    frexp(factor, &exponent);
    return (Factors){
        .gradient = {ldexpf(1, exponent / 2), (float)ldexp(factor, -(exponent / 2))},
        .rate = rate,
        .retained = update->decays ? (float)(1 - (double)rate * update->scalars->weight_decay) : 1,
    };
}

static inline Vec load_gradient(const Update *update, Factors factors, int64_t j, int64_t left) {
    return vec_load_part(update->gradient + j, left) * factors.gradient[0] * factors.gradient[1];
}

static void adamw_run(AdamW op, Factors factors, int64_t first, int64_t end) {
    const UpdateScalars s = *op.update.scalars;
    const float step = factors.rate / s.first_correction, root_correction = 1 / sqrtf(s.second_correction);
    float *master = op.update.master;
    for (int64_t j = first; j < end; j += LANES) {
        const int64_t left = end - j;
        const Vec g = load_gradient(&op.update, factors, j, left);
        const Vec m = op.beta1 * vec_load_part(op.m + j, left) + op.beta1_complement * g;
        const Vec v = op.beta2 * vec_load_part(op.v + j, left) + op.beta2_complement * g * g;
        const Vec change = step * m / (vec_sqrt(v) * root_correction + op.eps);
        vec_store_part(op.m + j, m, left);
        vec_store_part(op.v + j, v, left);
        vec_store_part(master + j, vec_load_part(master + j, left) * factors.retained - change, left);
    }
}

static void adamw_part(const void *arguments, const Task *task) {
    const AdamW *op = arguments;
    const Factors factors = factors_of(&op->update);
    for (int64_t first = task->first; first < task->end; first += RUN) {
        const int64_t end = min_i64(task->end, first + RUN);
        if (!update_is_skipped(&op->update)) {
            adamw_run(*op, factors, first, end);
            refresh_working_copy(op->update.working, op->update.master, first, end);
        }
        if (!op->leaves_gradient) row_clear(op->update.gradient + first, end - first);
    }
}

void cpu_adamw(Launch *launch, const AdamW *op) {
    run_tasks(launch, work_on_runs(op->count), adamw_part, op);
}

/* Leaves u in x. */
static void momentum_part(const void *arguments, const Task *task) {
    const Muon op = *(const Muon *)arguments;
    const Factors factors = factors_of(&op.update);
    float *x = op.x;
    if (update_is_skipped(&op.update)) {
        row_clear(x + task->first, task->end - task->first);
    } else {
        for (int64_t j = task->first; j < task->end; j += LANES) {
            const int64_t left = task->end - j;
            const Vec share = op.momentum_complement * load_gradient(&op.update, factors, j, left);
            const Vec m = op.momentum * vec_load_part(op.m + j, left) + share;
            vec_store_part(op.m + j, m, left);
            vec_store_part(x + j, op.nesterov ? op.momentum * m + share : m, left);
        }
    }
    row_clear(op.update.gradient + task->first, task->end - task->first);
}

void cpu_muon_start(Launch *launch, const Muon *op) {
    REQUIRE(op->x_dtype == DTYPE_F32);
    const int64_t size = op->matrix_elements;
    run_tasks(launch, work_on_runs(op->matrices * size), momentum_part, op);
    const size_t scratch_before = launch->scratch_used;
    for (int64_t i = 0; i < op->matrices; i++) {
        const Matrix x = matrix_dense((float *)op->x + i * size, 1, size, DTYPE_F32);
        double squares = 0;
        launch->scratch_used = scratch_before;
        cpu_sum_squares(launch, &(SumSquares){x.data, size, &squares});
        cpu_combine(launch, &(Combine){.a = x, .y = x, .scale = (float)(1 / fmax(sqrt(squares), MUON_LEAST_NORM))});
    }
}

static void muon_finish_part(const void *arguments, const Task *task) {
    const Muon *op = arguments;
    if (update_is_skipped(&op->update)) return;
    const Factors factors = factors_of(&op->update);
    float *master = op->update.master;
    for (int64_t first = task->first; first < task->end; first += RUN) {
        const int64_t count = min_i64(task->end - first, RUN);
        row_scale(master + first, master + first, factors.retained, count);
        row_add(master + first, (const float *)op->x + first, -factors.rate * op->scale, count);
        refresh_working_copy(op->update.working, master, first, first + count);
    }
}

void cpu_muon_finish(Launch *launch, const Muon *op) {
    run_tasks(launch, work_on_runs(op->matrices * op->matrix_elements), muon_finish_part, op);
}
