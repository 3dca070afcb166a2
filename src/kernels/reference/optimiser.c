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

static void update_weights(const AdamW *a, double gradient_factor) {
    const UpdateScalars *s = a->scalars;
    const double rate = s->learning_rate, decay = a->decays ? s->weight_decay : 0;
    for (int64_t i = 0; i < a->count; i++) {
        const double g = a->gradient[i] * gradient_factor;
        const double m = (double)a->beta1 * a->m[i] + a->beta1_complement * g;
        const double v = (double)a->beta2 * a->v[i] + a->beta2_complement * g * g;
        const double direction = (m / s->first_correction) / (sqrt(v / s->second_correction) + a->eps);
        a->master[i] = (float)(a->master[i] * (1 - rate * decay) - rate * direction);
        a->m[i] = (float)m;
        a->v[i] = (float)v;
    }
}

void reference_adamw(Launch *launch, const AdamW *a) {
    if (launch->measuring) return;
    const UpdateScalars *s = a->scalars;
    const double norm = s->gradient_scale * sqrt(s->gradient_squares);
    if (isfinite(norm)) {
        const double clip = s->max_norm > 0 ? fmin(1, s->max_norm / (norm + 1e-6)) : 1;
        update_weights(a, s->gradient_scale * clip);
        reference_cast_weights(launch, &(CastWeights){a->master, a->working, a->count});
    }
    for (int64_t i = 0; i < a->count; i++) a->gradient[i] = 0;
}
