#include "kernels/reference/reference.h"

Query reference_query(const Attention *a, int64_t token, int head, int64_t place, int64_t origin) {
    const int64_t count = a->window > 0 ? min_i64(a->window, place + 1) : place + 1;
    const int64_t first_place = place + 1 - count;
    return (Query){token, head, origin + first_place, count, first_place};
}

static int64_t kv_head_of(const Attention *a, int head) {
    return head / (a->heads / a->kv_heads);
}

static double sink_of(const Attention *a, int head) {
    return a->sinks ? a->sinks[head] : -INFINITY;
}

/* The product of a head of one row with a head of another. */
static double head_dot(Matrix a, int64_t a_row, int64_t a_head, Matrix b, int64_t b_row, int64_t b_head, int width) {
    double sum = 0;
    for (int i = 0; i < width; i++) sum += get(a, a_row, a_head * width + i) * get(b, b_row, b_head * width + i);
    return sum;
}

static void add_head(double *sum, double weight, Matrix m, int64_t row, int64_t head, int width) {
    for (int i = 0; i < width; i++) sum[i] += weight * get(m, row, head * width + i);
}

/* Fills in the weight of each visible key, before dropout. */
static Softmax weigh_keys(const Attention *a, const Query *query, double *weights) {
    const int64_t kv_head = kv_head_of(a, query->head);
    Softmax softmax = {.max_logit = -INFINITY};
    for (int64_t j = 0; j < query->count; j++) {
        weights[j] = a->scale * head_dot(a->q, query->token, query->head, a->k, query->first + j, kv_head, a->key_dim);
        softmax.max_logit = fmax(softmax.max_logit, weights[j]);
    }
    const double largest = fmax(softmax.max_logit, sink_of(a, query->head));
    double sum = exp(sink_of(a, query->head) - largest);
    for (int64_t j = 0; j < query->count; j++) sum += exp(weights[j] - largest);
    softmax.log_sum = largest + log(sum);
    for (int64_t j = 0; j < query->count; j++) weights[j] = exp(weights[j] - softmax.log_sum);
    return softmax;
}

static double dropout_of(const Attention *a, const Query *query, int64_t j) {
    return reference_dropout_factor(&a->dropout, query->token, query->head, query->first_place + j);
}

Softmax reference_attend(const Attention *a, const Query *query) {
    double *weights = new_doubles(query->count), *o = new_doubles(a->value_dim);
    const Softmax softmax = weigh_keys(a, query, weights);
    for (int64_t j = 0; j < query->count; j++) {
        const double weight = weights[j] * dropout_of(a, query, j);
        add_head(o, weight, a->v, query->first + j, kv_head_of(a, query->head), a->value_dim);
    }
    put_run(a->o, query->token, (int64_t)query->head * a->value_dim, a->value_dim, o);
    free(o);
    free(weights);
    return softmax;
}

static Query batch_query(const Attention *a, int64_t token, int head) {
    const int64_t start = a->borders.documents[a->borders.document_of[token]].start;
    return reference_query(a, token, head, token - start, start);
}

void reference_attention(Launch *launch, const Attention *a) {
    if (launch->measuring) return;
    const int64_t tokens = a->borders.tokens;
    double *max_logits = new_doubles(tokens);
    for (int head = 0; head < a->heads; head++) {
#pragma omp parallel for schedule(dynamic, 16) num_threads(launch->device->threads)
        for (int64_t t = 0; t < tokens; t++) {
            const Query query = batch_query(a, t, head);
            const Softmax softmax = reference_attend(a, &query);
            if (a->log_sum) a->log_sum[head * tokens + t] = (float)softmax.log_sum;
            max_logits[t] = softmax.max_logit;
        }
        for (int64_t t = 0; a->max_logit && t < tokens; t++) {
            if (a->is_real[t]) a->max_logit[head] = fmaxf(a->max_logit[head], (float)max_logits[t]);
        }
    }
    free(max_logits);
}

/* Writes the query's dq, adds to dk and dv ([place in the document, width]), and returns the sink's gradient. */
static double query_backward(const Attention *a, const Query *query, double *dk, double *dv) {
    const int64_t kv_head = kv_head_of(a, query->head), t = query->token;
    double *weights = new_doubles(2 * query->count), *d_weights = weights + query->count;
    double *dq = new_doubles(a->key_dim);
    const Softmax softmax = weigh_keys(a, query, weights);

    for (int64_t j = 0; j < query->count; j++) {
        const double factor = dropout_of(a, query, j);
        d_weights[j] = factor * head_dot(a->d_o, t, query->head, a->v, query->first + j, kv_head, a->value_dim);
        double *dv_row = dv + (query->first_place + j) * a->value_dim;
        add_head(dv_row, factor * weights[j], a->d_o, t, query->head, a->value_dim);
    }
    const double d_log_sum = -dot(weights, d_weights, query->count);
    for (int64_t j = 0; j < query->count; j++) {
        const double d_product = a->scale * weights[j] * (d_weights[j] + d_log_sum);
        add_head(dq, d_product, a->k, query->first + j, kv_head, a->key_dim);
        add_head(dk + (query->first_place + j) * a->key_dim, d_product, a->q, t, query->head, a->key_dim);
    }
    put_run(a->dq, t, (int64_t)query->head * a->key_dim, a->key_dim, dq);
    free(dq);
    free(weights);
    return d_log_sum * exp(sink_of(a, query->head) - softmax.log_sum);
}

/* `d_sinks` is this document's, [heads]. */
static void kv_head_backward(const Attention *a, const Document *document, int kv_head, double *d_sinks) {
    const int group = a->heads / a->kv_heads;
    const int64_t start = document->start, length = document->length;
    double *dk = new_doubles(length * a->key_dim), *dv = new_doubles(length * a->value_dim);
    for (int head = kv_head * group; head < (kv_head + 1) * group; head++) {
        for (int64_t t = start; t < start + length; t++) {
            const Query query = batch_query(a, t, head);
            d_sinks[head] += query_backward(a, &query, dk, dv);
        }
    }
    for (int64_t place = 0; place < length; place++) {
        put_run(a->dk, start + place, (int64_t)kv_head * a->key_dim, a->key_dim, dk + place * a->key_dim);
        put_run(a->dv, start + place, (int64_t)kv_head * a->value_dim, a->value_dim, dv + place * a->value_dim);
    }
    free(dv);
    free(dk);
}

void reference_attention_backward(Launch *launch, const Attention *a) {
    if (launch->measuring) return;
    const int64_t documents = a->borders.counts->documents;
    double *d_sinks = new_doubles(documents * a->heads);
#pragma omp parallel for collapse(2) schedule(dynamic) num_threads(launch->device->threads)
    for (int64_t d = 0; d < documents; d++) {
        for (int kv_head = 0; kv_head < a->kv_heads; kv_head++) {
            kv_head_backward(a, &a->borders.documents[d], kv_head, d_sinks + d * a->heads);
        }
    }
    for (int head = 0; head < a->heads; head++) {
        double sum = 0;
        for (int64_t d = 0; d < documents; d++) sum += d_sinks[d * a->heads + head];
        add_to_gradient(a->d_sinks, head, sum);
    }
    free(d_sinks);
}
