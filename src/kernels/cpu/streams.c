#include "kernels/cpu/cpu.h"
#include "kernels/sinkhorn.h"

static Work work_on_weights(const StreamWeights *op) {
    return work_on_rows(op->logits.rows, op->logits.cols * op->iterations);
}

static void weights_rows(const void *arguments, const Task *task) {
    const StreamWeights *op = arguments;
    for (int64_t t = task->first; t < task->end; t++) token_stream_weights(op, t, float_row(op->weights, t), NULL);
}

void cpu_stream_weights(Launch *launch, const StreamWeights *op) {
    run_tasks(launch, work_on_weights(op), weights_rows, op);
}

static void weights_backward_rows(const void *arguments, const Task *task) {
    const StreamWeights *op = arguments;
    float *d_base = task->workspace + stream_weights_workspace(op), d_scale[STREAM_SCALES] = {0};
    for (int64_t t = task->first; t < task->end; t++) {
        token_stream_weights_backward(op, t, task->workspace, d_base, d_scale);
        row_add(task->sums[0], d_base, 1, op->logits.cols);
        row_add(task->sums[1], d_scale, 1, stream_scales(op));
    }
}

void cpu_stream_weights_backward(Launch *launch, const StreamWeights *op) {
    Work work = work_on_weights(op);
    work.workspace = stream_weights_workspace(op) + op->logits.cols;
    work.sums[0] = (WorkSum){op->d_base, op->logits.cols};
    work.sums[1] = (WorkSum){op->d_scale, stream_scales(op)};
    run_tasks(launch, work, weights_backward_rows, op);
}

static void mix_rows(const void *arguments, const Task *task) {
    const MixStreams *op = arguments;
    const int64_t width = op->width;
    for (int64_t t = task->first; t < task->end; t++) {
        const float *x = float_row(op->x, t), *mix = float_row(op->mix, t);
        const float *delta = float_row(op->delta, t), *spread = float_row(op->spread, t);
        for (int64_t j = 0; j < op->outputs; j++) {
            float *y = float_row(op->y, t) + j * width;
            row_clear(y, width);
            if (delta) row_add(y, delta, spread ? spread[j] : 1, width);
            for (int64_t i = 0; i < op->inputs; i++) row_add(y, x + i * width, mix[i * op->outputs + j], width);
        }
    }
}

void cpu_mix_streams(Launch *launch, const MixStreams *op) {
    run_tasks(launch, work_on_rows(op->y.rows, op->y.cols + op->x.cols), mix_rows, op);
}

/* The gradients of one input stream, and of its coefficients, if it has any. */
static void input_backward(const MixStreams *op, const float *dy, const float *x, const float *coefficients, float *dx,
                           float *d_coefficients) {
    row_clear(dx, op->width);
    for (int64_t j = 0; j < op->outputs; j++) {
        row_add(dx, dy + j * op->width, coefficients ? coefficients[j] : 1, op->width);
        if (coefficients) d_coefficients[j] = row_dot(x, dy + j * op->width, op->width);
    }
}

static void mix_backward_rows(const void *arguments, const Task *task) {
    const MixStreams *op = arguments;
    for (int64_t t = task->first; t < task->end; t++) {
        const float *dy = float_row(op->dy, t);
        for (int64_t i = 0; i < op->inputs; i++) {
            input_backward(op, dy, float_row(op->x, t) + i * op->width, float_row(op->mix, t) + i * op->outputs,
                           float_row(op->dx, t) + i * op->width, float_row(op->d_mix, t) + i * op->outputs);
        }
        if (!op->d_delta.data) continue;
        input_backward(op, dy, float_row(op->delta, t), float_row(op->spread, t), float_row(op->d_delta, t),
                       float_row(op->d_spread, t));
    }
}

void cpu_mix_streams_backward(Launch *launch, const MixStreams *op) {
    run_tasks(launch, work_on_rows(op->dy.rows, op->dy.cols + op->x.cols), mix_backward_rows, op);
}
