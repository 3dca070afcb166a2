#include <string.h>

#include "kernels/reference/reference.h"

static const double l2_eps = 1e-6;

/* One value head's walk through one document. States are [key_dim, value_dim]. */
typedef struct Walk {
    const Scan *scan;
    const Document *document;
    int64_t head, key_head, key_dim, value_dim, state_size;

    /* The current token. */
    double beta;
    double *q, *k, *decay; /* [key_dim] */
    double *v, *error;     /* [value_dim]; u = beta * error */
} Walk;

static Walk walk_open(const Scan *s, int32_t document, int64_t head) {
    Walk w = {.scan = s, .document = &s->borders.documents[document], .head = head};
    w.key_head = head / (s->value_heads / s->key_heads);
    w.key_dim = s->key_dim;
    w.value_dim = s->value_dim;
    w.state_size = w.key_dim * w.value_dim;
    w.q = new_doubles(3 * w.key_dim + 2 * w.value_dim);
    w.k = w.q + w.key_dim;
    w.decay = w.k + w.key_dim;
    w.v = w.decay + w.key_dim;
    w.error = w.v + w.value_dim;
    return w;
}

static void walk_close(Walk *w) {
    free(w->q);
}

/* Both do nothing if there are no stored states, or the document has no slot. */
static void read_state(const Walk *w, double *state, const float *stored) {
    if (!stored || w->document->slot < 0) return;
    stored += ((int64_t)w->document->slot * w->scan->value_heads + w->head) * w->state_size;
    for (int64_t i = 0; i < w->state_size; i++) state[i] = stored[i];
}

static void write_state(const Walk *w, float *stored, const double *state) {
    if (!stored || w->document->slot < 0) return;
    stored += ((int64_t)w->document->slot * w->scan->value_heads + w->head) * w->state_size;
    for (int64_t i = 0; i < w->state_size; i++) stored[i] = (float)state[i];
}

static bool gate_by_channel(const Scan *s) {
    return s->log_decay.cols != s->value_heads;
}

static void normalise(double *x, int64_t count) {
    const double length = sqrt(dot(x, x, count) + l2_eps);
    for (int64_t i = 0; i < count; i++) x[i] /= length;
}

/* Loads token t, and finds its error from the state before it. */
static void load_token(Walk *w, int64_t t, const double *before) {
    const Scan *s = w->scan;
    get_run(w->q, s->q, t, w->key_head * w->key_dim, w->key_dim);
    get_run(w->k, s->k, t, w->key_head * w->key_dim, w->key_dim);
    get_run(w->v, s->v, t, w->head * w->value_dim, w->value_dim);
    if (s->normalise_qk) {
        normalise(w->q, w->key_dim);
        normalise(w->k, w->key_dim);
    }
    w->beta = get(s->beta, t, w->head);
    for (int64_t i = 0; i < w->key_dim; i++) {
        w->decay[i] = exp(get(s->log_decay, t, gate_by_channel(s) ? w->head * w->key_dim + i : w->head));
    }
    memcpy(w->error, w->v, (size_t)w->value_dim * sizeof(double));
    for (int64_t i = 0; s->rule == SCAN_DELTA && i < w->key_dim; i++) {
        const double weight = w->k[i] * w->decay[i], *row = before + i * w->value_dim;
        for (int64_t j = 0; j < w->value_dim; j++) w->error[j] -= weight * row[j];
    }
}

/* `after` may be `before`. */
static void step(Walk *w, int64_t t, const double *before, double *after) {
    load_token(w, t, before);
    for (int64_t i = 0; i < w->key_dim; i++) {
        const double decay = w->decay[i], weight = w->k[i] * w->beta;
        const int64_t row = i * w->value_dim;
        for (int64_t j = 0; j < w->value_dim; j++) after[row + j] = decay * before[row + j] + weight * w->error[j];
    }
}

static double skip_of(const Walk *w) {
    return w->scan->skip ? w->scan->skip[w->head] : 0;
}

static void head_forward(const Scan *s, int32_t document, int64_t head) {
    Walk w = walk_open(s, document, head);
    double *state = new_doubles(w.state_size), *o = new_doubles(w.value_dim);
    if (w.document->past > 0) read_state(&w, state, s->initial_state);
    for (int64_t t = w.document->start; t < w.document->start + w.document->length; t++) {
        step(&w, t, state, state);
        for (int64_t j = 0; j < w.value_dim; j++) o[j] = skip_of(&w) * w.v[j];
        for (int64_t i = 0; i < w.key_dim; i++) {
            const double weight = s->scale * w.q[i];
            for (int64_t j = 0; j < w.value_dim; j++) o[j] += weight * state[i * w.value_dim + j];
        }
        put_run(s->o, t, head * w.value_dim, w.value_dim, o);
    }
    write_state(&w, s->final_state, state);
    free(o);
    free(state);
    walk_close(&w);
}

/* The backward pass walks the document again. */
size_t reference_scan_kept_bytes(const Scan *s) {
    return 0;
}

void reference_scan(Launch *launch, const Scan *s) {
    if (launch->measuring) return;
#pragma omp parallel for collapse(2) schedule(dynamic) num_threads(launch->device->threads)
    for (int32_t document = 0; document < s->borders.counts->documents; document++) {
        for (int head = 0; head < s->value_heads; head++) head_forward(s, document, head);
    }
}

/* The adjoint of one token's step and output. Turns the gradient of the state after it into that of the state before,
 * and adds to dq and dk, which are those of the normalised heads. */
static void step_backward(Walk *w, int64_t t, const double *before, const double *after, double *d_state, double *dq,
                          double *dk) {
    const Scan *s = w->scan;
    const int64_t width = w->value_dim;
    double *d_o = new_doubles(2 * width), *du = d_o + width;
    load_token(w, t, before);
    get_run(d_o, s->d_o, t, w->head * width, width);

    for (int64_t i = 0; i < w->key_dim; i++) {
        double *d_row = d_state + i * width;
        dq[i] += s->scale * dot(after + i * width, d_o, width);
        for (int64_t j = 0; j < width; j++) d_row[j] += s->scale * w->q[i] * d_o[j];
        dk[i] += w->beta * dot(d_row, w->error, width);
        for (int64_t j = 0; j < width; j++) du[j] += w->k[i] * d_row[j];
    }
    put(s->d_beta, t, w->head, dot(du, w->error, width));
    for (int64_t j = 0; j < width; j++) put(s->dv, t, w->head * width + j, w->beta * du[j] + skip_of(w) * d_o[j]);

    double d_head_decay = 0;
    for (int64_t i = 0; i < w->key_dim; i++) {
        double *d_row = d_state + i * width;
        if (s->rule == SCAN_DELTA) {
            dk[i] -= w->beta * w->decay[i] * dot(before + i * width, du, width);
            for (int64_t j = 0; j < width; j++) d_row[j] -= w->beta * w->k[i] * du[j];
        }
        for (int64_t j = 0; j < width; j++) d_row[j] *= w->decay[i];
        const double d_decay = dot(d_row, before + i * width, width);
        if (gate_by_channel(s)) put(s->d_log_decay, t, w->head * w->key_dim + i, d_decay);
        d_head_decay += d_decay;
    }
    if (!gate_by_channel(s)) put(s->d_log_decay, t, w->head, d_head_decay);
    free(d_o);
}

/* dq and dk are [the document's length, key_dim]. Every token's state would take too much memory, so one is kept for
 * each stretch of tokens, and a stretch is walked again just before its adjoint. */
static void head_backward(const Scan *s, int32_t document, int64_t head, double *dq, double *dk) {
    Walk w = walk_open(s, document, head);
    const int64_t start = w.document->start, length = w.document->length, size = w.state_size;
    const int64_t stretch = (int64_t)ceil(sqrt((double)length)), stretches = ceil_div(length, stretch);
    double *entering = new_doubles(stretches * size), *states = new_doubles((stretch + 1) * size);
    double *d_state = new_doubles(size);

    if (w.document->past > 0) read_state(&w, states, s->initial_state);
    for (int64_t place = 0; place < length; place++) {
        if (place % stretch == 0) memcpy(entering + place / stretch * size, states, (size_t)size * sizeof(double));
        step(&w, start + place, states, states);
    }

    read_state(&w, d_state, s->d_final_state);
    for (int64_t index = stretches - 1; index >= 0; index--) {
        const int64_t first = index * stretch, count = min_i64(stretch, length - first);
        memcpy(states, entering + index * size, (size_t)size * sizeof(double));
        for (int64_t i = 0; i < count; i++) step(&w, start + first + i, states + i * size, states + (i + 1) * size);
        for (int64_t i = count - 1; i >= 0; i--) {
            const int64_t row = (first + i) * w.key_dim;
            step_backward(&w, start + first + i, states + i * size, states + (i + 1) * size, d_state, dq + row,
                          dk + row);
        }
    }
    if (w.document->past > 0) write_state(&w, s->d_initial_state, d_state);
    free(d_state);
    free(states);
    free(entering);
    walk_close(&w);
}

/* Writes one head of dx, the gradient of q or k, from that of its normalised form. */
static void put_key_gradient(const Scan *s, Matrix x, Matrix dx, int64_t t, int64_t first, double *gradient) {
    if (s->normalise_qk) {
        double *raw = new_doubles(s->key_dim);
        get_run(raw, x, t, first, s->key_dim);
        const double squares = dot(raw, raw, s->key_dim) + l2_eps;
        const double along_raw = dot(gradient, raw, s->key_dim) / squares;
        for (int i = 0; i < s->key_dim; i++) gradient[i] = (gradient[i] - along_raw * raw[i]) / sqrt(squares);
        free(raw);
    }
    put_run(dx, t, first, s->key_dim, gradient);
}

static void key_head_backward(const Scan *s, int32_t document, int64_t key_head) {
    const int64_t start = s->borders.documents[document].start, length = s->borders.documents[document].length;
    const int64_t group = s->value_heads / s->key_heads;
    double *dq = new_doubles(length * s->key_dim), *dk = new_doubles(length * s->key_dim);
    for (int64_t i = 0; i < group; i++) head_backward(s, document, key_head * group + i, dq, dk);
    for (int64_t place = 0; place < length; place++) {
        put_key_gradient(s, s->q, s->dq, start + place, key_head * s->key_dim, dq + place * s->key_dim);
        put_key_gradient(s, s->k, s->dk, start + place, key_head * s->key_dim, dk + place * s->key_dim);
    }
    free(dk);
    free(dq);
}

void reference_scan_backward(Launch *launch, const Scan *s) {
    if (launch->measuring) return;
    for (int64_t head = 0; s->d_skip && head < s->value_heads; head++) {
        double sum = 0;
        for (int64_t t = 0; t < s->v.rows; t++) {
            for (int64_t j = head * s->value_dim; j < (head + 1) * s->value_dim; j++) {
                sum += get(s->v, t, j) * get(s->d_o, t, j);
            }
        }
        add_to_gradient(s->d_skip, head, sum);
    }
#pragma omp parallel for collapse(2) schedule(dynamic) num_threads(launch->device->threads)
    for (int32_t document = 0; document < s->borders.counts->documents; document++) {
        for (int key_head = 0; key_head < s->key_heads; key_head++) key_head_backward(s, document, key_head);
    }
}
