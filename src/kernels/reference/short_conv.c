#include "kernels/reference/reference.h"

static float *history_at(const ShortConv *c, const Document *document, int64_t row, int64_t channel) {
    return c->history + ((int64_t)document->slot * (c->width - 1) + row) * c->x.cols + channel;
}

/* `place` counts from the document's first token in this batch, and is negative before it. */
static double input_at(const ShortConv *c, const Document *document, int64_t place, int64_t channel) {
    if (place >= 0) return get(c->x, document->start + place, channel);
    if (!c->history || document->past == 0 || document->slot < 0) return 0;
    return *history_at(c, document, c->width - 1 + place, channel);
}

static double convolve(const ShortConv *c, const Document *document, int64_t place, int64_t channel) {
    double sum = c->bias ? c->bias[channel] : 0;
    for (int j = 0; j < c->width; j++) {
        sum += c->weight[channel * c->width + j] * input_at(c, document, place - (c->width - 1) + j, channel);
    }
    return sum;
}

void reference_short_conv(Launch *launch, const ShortConv *c) {
    if (launch->measuring) return;
#pragma omp parallel for num_threads(launch->device->threads)
    for (int64_t channel = 0; channel < c->x.cols; channel++) {
        for (int32_t d = 0; d < c->borders.counts->documents; d++) {
            const Document *document = &c->borders.documents[d];
            for (int64_t place = 0; place < document->length; place++) {
                const double sum = convolve(c, document, place, channel);
                put(c->y, document->start + place, channel, reference_activation(ACT_SILU, sum));
            }
            if (!c->history || document->slot < 0) continue;
            /* Oldest first, since a short document moves later rows of the history to earlier ones. */
            for (int64_t row = 0; row < c->width - 1; row++) {
                const int64_t place = document->length - (c->width - 1) + row;
                *history_at(c, document, row, channel) = (float)input_at(c, document, place, channel);
            }
        }
    }
}

static void channel_backward(const ShortConv *c, int64_t channel) {
    double *dx = new_doubles(c->x.rows), *d_weight = new_doubles(c->width), d_bias = 0;
    for (int64_t t = 0; t < c->x.rows; t++) {
        const Document *document = &c->borders.documents[c->borders.document_of[t]];
        const double sum = convolve(c, document, t - document->start, channel);
        const double d_sum = get(c->dy, t, channel) * reference_activation_slope(ACT_SILU, sum);
        d_bias += d_sum;
        for (int j = 0; j < c->width; j++) {
            const int64_t source = t - (c->width - 1) + j;
            d_weight[j] += d_sum * input_at(c, document, source - document->start, channel);
            if (source >= document->start) dx[source] += d_sum * c->weight[channel * c->width + j];
        }
    }
    for (int64_t t = 0; t < c->x.rows; t++) put(c->dx, t, channel, dx[t]);
    for (int j = 0; j < c->width; j++) add_to_gradient(c->d_weight, channel * c->width + j, d_weight[j]);
    add_to_gradient(c->d_bias, channel, d_bias);
    free(d_weight);
    free(dx);
}

void reference_short_conv_backward(Launch *launch, const ShortConv *c) {
    if (launch->measuring) return;
#pragma omp parallel for num_threads(launch->device->threads)
    for (int64_t channel = 0; channel < c->x.cols; channel++) channel_backward(c, channel);
}
