#include "kernels/reference/reference.h"
#include "kernels/series.h"

typedef struct Key {
    bool is_entry;
    int item;
    const float *vector;
    double weight, dropout; /* for the head in hand */
} Key;

typedef struct Keys {
    Document document;
    Key *items; /* the caller frees them */
    int count;
} Keys;

static Keys list_keys(const SparseAttention *op, int64_t t) {
    Keys keys = {document_at(&op->borders, t)};
    const int place = place_of(&keys.document, t);
    keys.items = calloc(2 * ((size_t)place + 1), sizeof(Key));
    REQUIRE(keys.items);
    for (int j = (int)max_i64(place - op->window + 1, 0); j <= place; j++) {
        keys.items[keys.count++] = (Key){false, j, series_item(&op->tokens, &keys.document, j)};
    }
    for (int i = 0; op->entries.rows.data && (i + 1) * op->entries.ratio <= place + 1; i++) {
        if (op->chosen && i == op->chosen_count) break;
        const int w = op->chosen ? op->chosen[t * op->chosen_count + i] : i;
        keys.items[keys.count++] = (Key){true, w, series_item(&op->entries, &keys.document, w)};
    }
    return keys;
}

static double head_dot(const SparseAttention *op, Matrix m, int64_t t, int64_t head, const Key *key) {
    double sum = 0;
    for (int j = 0; j < op->head_dim; j++) sum += get(m, t, head * op->head_dim + j) * key->vector[j];
    return sum;
}

/* Sets the keys' weights and dropout factors, and returns log_sum. */
static double weigh_keys(const SparseAttention *op, int64_t t, int64_t head, Keys keys) {
    double largest = op->sinks[head];
    for (Key *key = keys.items; key < keys.items + keys.count; key++) {
        key->weight = op->scale * head_dot(op, op->q, t, head, key);
        key->dropout = reference_dropout_factor(&op->dropout, t, head, 2 * (int64_t)key->item + key->is_entry);
        largest = fmax(largest, key->weight);
    }
    double sum = exp(op->sinks[head] - largest);
    for (int i = 0; i < keys.count; i++) sum += exp(keys.items[i].weight - largest);
    for (int i = 0; i < keys.count; i++) keys.items[i].weight = exp(keys.items[i].weight - largest) / sum;
    return largest + log(sum);
}

void reference_sparse_attention(Launch *launch, const SparseAttention *op) {
    if (launch->measuring) return;
#pragma omp parallel for schedule(dynamic) num_threads(launch->device->threads)
    for (int64_t t = 0; t < op->borders.tokens; t++) {
        const Keys keys = list_keys(op, t);
        for (int64_t head = 0; head < op->heads; head++) {
            op->log_sum[t * op->heads + head] = (float)weigh_keys(op, t, head, keys);
            for (int j = 0; j < op->head_dim; j++) {
                double sum = 0;
                for (const Key *key = keys.items; key < keys.items + keys.count; key++) {
                    sum += key->weight * key->dropout * key->vector[j];
                }
                put(op->o, t, head * op->head_dim + j, sum);
            }
        }
        free(keys.items);
    }
}

/* Writes a head of dq, and adds to `d_keys`: the rows of the tokens, then those of the entries. Returns the sink's
 * gradient. */
static double head_adjoint(const SparseAttention *op, int64_t t, int64_t head, Keys keys, double *d_keys) {
    const double log_sum = weigh_keys(op, t, head, keys);
    const int64_t first = head * op->head_dim;
    double along = 0, *dq = new_doubles(op->head_dim);
    for (const Key *key = keys.items; key < keys.items + keys.count; key++) {
        along += key->weight * key->dropout * head_dot(op, op->d_o, t, head, key);
    }
    for (const Key *key = keys.items; key < keys.items + keys.count; key++) {
        const double d_product = op->scale * key->weight * (key->dropout * head_dot(op, op->d_o, t, head, key) - along);
        const Series *series = key->is_entry ? &op->entries : &op->tokens;
        const int64_t row = (keys.document.start + (key->item + 1) * series->ratio - 1) / series->spacing;
        double *d_key = d_keys + ((key->is_entry ? op->borders.tokens : 0) + row) * op->head_dim;
        for (int j = 0; j < op->head_dim; j++) {
            dq[j] += d_product * key->vector[j];
            d_key[j] += d_product * get(op->q, t, first + j) + key->weight * key->dropout * get(op->d_o, t, first + j);
        }
    }
    put_run(op->dq, t, first, op->head_dim, dq);
    free(dq);
    return -exp(op->sinks[head] - log_sum) * along;
}

void reference_sparse_attention_backward(Launch *launch, const SparseAttention *op) {
    if (launch->measuring) return;
    const int64_t tokens = op->borders.tokens, size = op->head_dim;
    double *d_keys = new_doubles((tokens + op->d_entries.rows) * size), *d_sinks = new_doubles(op->heads);
    for (int64_t t = 0; t < tokens; t++) {
        const Keys keys = list_keys(op, t);
        for (int64_t head = 0; head < op->heads; head++) d_sinks[head] += head_adjoint(op, t, head, keys, d_keys);
        free(keys.items);
    }
    for (int64_t t = 0; t < tokens; t++) put_run(op->d_tokens, t, 0, size, d_keys + t * size);
    for (int64_t r = 0; r < op->d_entries.rows; r++) put_run(op->d_entries, r, 0, size, d_keys + (tokens + r) * size);
    for (int64_t head = 0; head < op->heads; head++) add_to_gradient(op->d_sinks, head, d_sinks[head]);
    free(d_sinks);
    free(d_keys);
}
