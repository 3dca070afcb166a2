#include "graph/ops/streams.h"

#include "graph/adjoint.h"

static void weights_run(Launch *launch, const void *operands) {
    launch->device->kernels->stream_weights(launch, operands);
}

static void weights_backward_run(Launch *launch, const void *operands) {
    launch->device->kernels->stream_weights_backward(launch, operands);
}

static const Op op_weights_backward = {.name = "stream_weights_backward", .run = weights_backward_run};

static void weights_adjoint(Scope *s, const Node *forward) {
    Node *node = node_like(s, &op_weights_backward, forward);
    StreamWeights *w = node->operands;
    reads_again(node, w->scale);
    reads_again(node, w->base);
    reads_again(node, w->logits);
    reads_gradient(node, w->d_weights, w->weights);
    gives_gradient(node, w->d_logits, w->logits);
    gives_gradient(node, w->d_scale, w->scale);
    gives_gradient(node, w->d_base, w->base);
    node_add(node);
}

static const Op op_weights = {.name = "stream_weights", .run = weights_run, .adjoint = weights_adjoint};

Tensor *stream_weights(Scope *s, const StreamWeights *settings, Tensor *logits, Tensor *scale, Tensor *base) {
    Node *node = node_new(s, &op_weights, settings, sizeof *settings);
    StreamWeights *w = node->operands;
    reads(node, w->scale, scale);
    reads(node, w->base, base);
    reads(node, w->logits, logits);
    Tensor *weights = writes(node, w->weights, new_like(s, logits));
    node_add(node);
    return weights;
}

static void mix_run(Launch *launch, const void *operands) {
    launch->device->kernels->mix_streams(launch, operands);
}

static void mix_backward_run(Launch *launch, const void *operands) {
    launch->device->kernels->mix_streams_backward(launch, operands);
}

static const Op op_mix_backward = {.name = "mix_streams_backward", .run = mix_backward_run};

static void mix_adjoint(Scope *s, const Node *forward) {
    Node *node = node_like(s, &op_mix_backward, forward);
    MixStreams *m = node->operands;
    reads_again(node, m->x);
    reads_again(node, m->mix);
    if (reads_again(node, m->spread)) reads_again(node, m->delta);
    reads_gradient(node, m->dy, m->y);
    gives_gradient(node, m->dx, m->x);
    gives_gradient(node, m->d_mix, m->mix);
    gives_gradient(node, m->d_delta, m->delta);
    gives_gradient(node, m->d_spread, m->spread);
    node_add(node);
}

static const Op op_mix = {.name = "mix_streams", .run = mix_run, .adjoint = mix_adjoint};

static Tensor *mix_into(Scope *s, Tensor *y, int64_t outputs, Tensor *x, Tensor *mix, Tensor *delta, Tensor *spread) {
    Node *node = NODE_NEW(s, &op_mix, MixStreams, .inputs = mix ? (int)(width(mix) / outputs) : 0,
                          .outputs = (int)outputs, .width = width(y) / outputs);
    MixStreams *m = node->operands;
    reads(node, m->x, x);
    reads(node, m->mix, mix);
    reads(node, m->delta, delta);
    reads(node, m->spread, spread);
    writes(node, m->y, y);
    node_add(node);
    return y;
}

Tensor *start_streams(Scope *s, Tensor *x, int count, DType dtype) {
    return mix_into(s, new_tensor(s, x->rows, count * width(x), dtype), count, NULL, NULL, x, NULL);
}

Tensor *merge_streams(Scope *s, Tensor *streams, Tensor *weights) {
    Tensor *y = new_tensor(s, streams->rows, width(streams) / width(weights), streams->dtype);
    return mix_into(s, y, 1, streams, weights, NULL, NULL);
}

Tensor *add_to_streams(Scope *s, Tensor *streams, Tensor *mix, Tensor *delta, Tensor *spread) {
    return mix_into(s, new_like(s, streams), width(spread), streams, mix, delta, spread);
}
