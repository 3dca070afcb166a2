#include "kernels/cpu/cpu.h"
#include "kernels/series.h"

static void store_rows(const void *arguments, const Task *task) {
    const SeriesStore *op = arguments;
    const Series *series = &op->series;
    for (int64_t r = task->first; r < task->end; r++) {
        const SeriesRow row = series_row(series, &op->borders, r);
        if (!series_row_stays(series, &row)) continue;
        row_copy(series_cache_row(series, &row.document, row.item), float_row(series->rows, r), series->rows.cols);
    }
}

void cpu_series_store(Launch *launch, const SeriesStore *op) {
    run_tasks(launch, work_on_rows(op->series.rows.rows, op->series.rows.cols), store_rows, op);
}

/* A vector of channels of one entry. */
typedef struct Pool {
    const Compress *op;
    SeriesRow row;
    int first_place, end_place;
    int64_t channel, left;
    Vec largest, total, entry; /* of the softmax; and the result */
} Pool;

typedef struct Term {
    Vec value, logit;
} Term;

static inline Term load_term(const Pool *p, int place) {
    const Compress *op = p->op;
    const float *x = series_item(&op->x, &p->row.document, place);
    const float *value = x + pooled_column(op, p->row.item, place) + p->channel;
    const float *bias = op->bias + pooled_bias_index(op, p->row.item, place) + p->channel;
    const Vec gate = vec_load_part(value + op->x.rows.cols / 2, p->left);
    return (Term){vec_load_part(value, p->left), gate + vec_load_part(bias, p->left)};
}

static Pool pool(const Compress *op, SeriesRow row, int64_t channel) {
    Pool p = {op, row, pooled_first(op, row.item), (row.item + 1) * op->entries.ratio, channel};
    p.left = op->size - channel;
    if (!row.filled) return p;
    p.largest = vec_splat(-INFINITY);
    for (int place = p.first_place; place < p.end_place; place++) {
        p.largest = vec_max(load_term(&p, place).logit, p.largest);
    }
    for (int place = p.first_place; place < p.end_place; place++) {
        const Term term = load_term(&p, place);
        const Vec weight = vec_exp(term.logit - p.largest);
        p.total += weight;
        p.entry += weight * term.value;
    }
    p.entry /= p.total;
    return p;
}

static Work work_on_entries(const Compress *op) {
    return work_on_rows(ceil_div(op->borders.tokens, op->entries.spacing), op->entries.ratio * op->x.rows.cols);
}

static void compress_rows(const void *arguments, const Task *task) {
    const Compress *op = arguments;
    for (int64_t r = task->first; r < task->end; r++) {
        const SeriesRow row = series_row(&op->entries, &op->borders, r);
        op->entry_positions[r] = entry_position(op, &row);
        for (int64_t j = 0; j < op->size; j += LANES) {
            const Pool p = pool(op, row, j);
            vec_store_part(float_row(op->entries.rows, r) + j, p.entry, p.left);
        }
    }
}

void cpu_compress(Launch *launch, const Compress *op) {
    run_tasks(launch, work_on_entries(op), compress_rows, op);
}

/* An element of x belongs to at most one entry, so no two tasks write the same one. */
static void compress_backward_rows(const void *arguments, const Task *task) {
    const Compress *op = arguments;
    for (int64_t r = task->first; r < task->end; r++) {
        const SeriesRow row = series_row(&op->entries, &op->borders, r);
        for (int64_t j = 0; row.filled && j < op->d_entries.cols; j += LANES) {
            const Pool p = pool(op, row, j);
            const Vec share = vec_load_part(float_row(op->d_entries, r) + j, p.left) / p.total;
            for (int place = p.first_place; place < p.end_place; place++) {
                const Term term = load_term(&p, place);
                const Vec d_value = share * vec_exp(term.logit - p.largest), d_gate = d_value * (term.value - p.entry);
                float *dx = float_row(op->dx, row.document.start + place) + pooled_column(op, row.item, place) + j;
                vec_store_part(dx, d_value, p.left);
                vec_store_part(dx + op->dx.cols / 2, d_gate, p.left);
                vec_add_to_part(task->sums[0] + pooled_bias_index(op, row.item, place) + j, d_gate, p.left);
            }
        }
    }
}

void cpu_compress_backward(Launch *launch, const Compress *op) {
    cpu_combine(launch, &(Combine){.y = op->dx});
    Work work = work_on_entries(op);
    work.sums[0] = (WorkSum){op->d_bias, op->entries.ratio * op->dx.cols / 2};
    run_tasks(launch, work, compress_backward_rows, op);
}
