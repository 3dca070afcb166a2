#include "kernels/reference/reference.h"
#include "kernels/series.h"

/* Item by item, so that a later one overwrites an earlier. */
void reference_series_store(Launch *launch, const SeriesStore *op) {
    if (launch->measuring) return;
    const Series *series = &op->series;
    for (int64_t t = 0; t < op->borders.tokens; t++) {
        const Document document = document_at(&op->borders, t);
        const int seen = place_of(&document, t) + 1;
        if (document.slot < 0 || seen % series->ratio != 0) continue;
        const int64_t row = (int64_t)document.slot * series->cached + (seen / series->ratio - 1) % series->cached;
        for (int64_t j = 0; j < series->rows.cols; j++) {
            put(series->cache, row, j, get(series->rows, t / series->spacing, j));
        }
    }
}

/* One channel of one token's part in an entry. */
typedef struct Term {
    int64_t token, column, bias_index;
    double value, weight;
} Term;

/* Fills in the terms of a channel of the entry that token `t` closes, and returns their count. */
static int pool(const Compress *op, int64_t t, int64_t channel, Term *terms) {
    const Document document = document_at(&op->borders, t);
    const int ratio = op->entries.ratio, last = place_of(&document, t);
    const int count = (int)min_i64((int64_t)op->windows * ratio, last + 1);
    const int64_t values = op->x.rows.cols / 2;
    double largest = -INFINITY, sum = 0;
    for (int back = 0; back < count; back++) {
        const float *x = series_item(&op->x, &document, last - back);
        const int64_t column = (op->windows - 1 - back / ratio) * op->size + channel;
        const int64_t bias_index = (last - back) % ratio * values + column;
        terms[back] =
            (Term){t - back, column, bias_index, x[column], (double)x[values + column] + op->bias[bias_index]};
        largest = fmax(largest, terms[back].weight);
    }
    for (int i = 0; i < count; i++) sum += exp(terms[i].weight - largest);
    for (int i = 0; i < count; i++) terms[i].weight = exp(terms[i].weight - largest) / sum;
    return count;
}

static double pooled_value(const Term *terms, int count) {
    double sum = 0;
    for (int i = 0; i < count; i++) sum += terms[i].weight * terms[i].value;
    return sum;
}

static bool closes_entry(const Compress *op, int64_t t) {
    const Document document = document_at(&op->borders, t);
    return (place_of(&document, t) + 1) % op->entries.ratio == 0;
}

static Term *new_terms(const Compress *op) {
    Term *terms = calloc((size_t)op->windows * (size_t)op->entries.ratio, sizeof *terms);
    REQUIRE(terms);
    return terms;
}

static void clear_matrix(Matrix m) {
    for (int64_t i = 0; i < m.rows * m.cols; i++) put(m, i / m.cols, i % m.cols, 0);
}

void reference_compress(Launch *launch, const Compress *op) {
    if (launch->measuring) return;
    const Matrix entries = op->entries.rows;
    Term *terms = new_terms(op);
    clear_matrix(entries);
    memset(op->entry_positions, 0, (size_t)entries.rows * sizeof(int32_t));
    for (int64_t t = 0; t < op->borders.tokens; t++) {
        if (!closes_entry(op, t)) continue;
        const int64_t row = t / op->entries.spacing;
        op->entry_positions[row] = (int32_t)max_i64(op->positions[t] - (op->entries.ratio - 1), 0);
        for (int64_t j = 0; j < entries.cols; j++) put(entries, row, j, pooled_value(terms, pool(op, t, j, terms)));
    }
    free(terms);
}

void reference_compress_backward(Launch *launch, const Compress *op) {
    if (launch->measuring) return;
    const int64_t values = op->x.rows.cols / 2, biases = op->entries.ratio * values;
    Term *terms = new_terms(op);
    double *d_bias = new_doubles(biases);
    clear_matrix(op->dx);
    for (int64_t t = 0; t < op->borders.tokens; t++) {
        for (int64_t j = 0; closes_entry(op, t) && j < op->d_entries.cols; j++) {
            const int count = pool(op, t, j, terms);
            const double entry = pooled_value(terms, count), d_entry = get(op->d_entries, t / op->entries.spacing, j);
            for (const Term *term = terms; term < terms + count; term++) {
                const double d_value = d_entry * term->weight, d_gate = d_value * (term->value - entry);
                put(op->dx, term->token, term->column, d_value);
                put(op->dx, term->token, values + term->column, d_gate);
                d_bias[term->bias_index] += d_gate;
            }
        }
    }
    for (int64_t i = 0; i < biases; i++) add_to_gradient(op->d_bias, i, d_bias[i]);
    free(d_bias);
    free(terms);
}
