#include "kernels/reference/reference.h"

void reference_sum_squares(Launch *launch, const SumSquares *s) {
    if (launch->measuring) return;
    double sum = 0;
    for (int64_t i = 0; i < s->count; i++) sum += (double)s->x[i] * s->x[i];
    *s->total += sum;
}

void reference_cast_weights(Launch *launch, const CastWeights *c) {
    if (launch->measuring || !c->working.data) return;
    for (int64_t i = 0; i < c->count; i++) {
        const float rounded = round_to_dtype(c->master[i], c->working.precision);
        floats_to((char *)c->working.data + (size_t)i * dtype_size(c->working.dtype), c->working.dtype, &rounded, 1);
    }
}

static bool is_skipped(const Update *u) {
    for (int group = 0; group < CLIP_GROUPS; group++) {
        if (!isfinite(u->scalars->gradient_squares[group])) return true;
    }
    return false;
}

static double clipped_gradient(const Update *u, int64_t i) {
    const UpdateScalars *s = u->scalars;
    const double norm = s->gradient_scale * sqrt(s->gradient_squares[u->clip_group]);
    const double clip = s->max_norm > 0 ? fmin(1, s->max_norm / (norm + 1e-6)) : 1;
    return u->gradient[i] * s->gradient_scale * clip;
}

static void move_weight(const Update *u, int64_t i, double direction) {
    const double rate = u->scalars->learning_rates[u->rate_group], decay = u->decays ? u->scalars->weight_decay : 0;
    u->master[i] = (float)(u->master[i] * (1 - rate * decay) - rate * direction);
}

void reference_adamw(Launch *launch, const AdamW *a) {
    if (launch->measuring) return;
    const Update *u = &a->update;
    if (!is_skipped(u)) {
        const UpdateScalars *s = u->scalars;
        for (int64_t i = 0; i < a->count; i++) {
            const double g = clipped_gradient(u, i);
            const double m = (double)a->beta1 * a->m[i] + a->beta1_complement * g;
            const double v = (double)a->beta2 * a->v[i] + a->beta2_complement * g * g;
            move_weight(u, i, (m / s->first_correction) / (sqrt(v / s->second_correction) + a->eps));
            a->m[i] = (float)m;
            a->v[i] = (float)v;
        }
        reference_cast_weights(launch, &(CastWeights){u->master, u->working, a->count});
    }
    for (int64_t i = 0; i < a->count && !a->leaves_gradient; i++) u->gradient[i] = 0;
}

void reference_muon_start(Launch *launch, const Muon *m) {
    if (launch->measuring) return;
    const int64_t size = m->matrix_elements;
    double *u = new_doubles(size);
    for (int64_t first = 0; first < m->matrices * size; first += size) {
        for (int64_t i = 0; i < size && !is_skipped(&m->update); i++) {
            const double share = m->momentum_complement * clipped_gradient(&m->update, first + i);
            const double average = (double)m->momentum * m->m[first + i] + share;
            u[i] = m->nesterov ? m->momentum * average + share : average;
            m->m[first + i] = (float)average;
        }
        const double norm = fmax(sqrt(dot(u, u, size)), MUON_LEAST_NORM);
        for (int64_t i = 0; i < size; i++) {
            ((float *)m->x)[first + i] = (float)(u[i] / norm);
            m->update.gradient[first + i] = 0;
        }
    }
    free(u);
}

void reference_muon_finish(Launch *launch, const Muon *m) {
    if (launch->measuring || is_skipped(&m->update)) return;
    const int64_t count = m->matrices * m->matrix_elements;
    for (int64_t i = 0; i < count; i++) move_weight(&m->update, i, (double)m->scale * ((const float *)m->x)[i]);
    reference_cast_weights(launch, &(CastWeights){m->update.master, m->update.working, count});
}

void reference_draw_weights(Launch *launch, const DrawWeights *d) {
    if (launch->measuring) return;
    CastWeights cast = d->weights;
    if (!cast.master) cast.master = cast.working.data;
    for (int64_t i = 0; i < cast.count; i++) cast.master[i] = drawn_weight(d, i);
    reference_cast_weights(launch, &cast);
}
