/* Products with a fused epilogue. A device that has none for the shape reports a missing kernel. */
#include "problems.h"

#define TIME_FUSED(t, which, name, operands)                                                                           \
    for (Stopwatch watch = {.pass = (which)};                                                                          \
         timing_advance(t, &watch,                                                                                     \
                        (t)->device->kernels->name &&                                                                  \
                            (t)->device->kernels->name(&(Launch){(t)->device, true, MEASURING_ADDRESS}, operands));)   \
    (t)->device->kernels->name(&watch.launch, operands)

static Matrix random_weight(Timing *t, Pass pass, int64_t rows, int64_t cols) {
    return timing_moves(t, pass, timing_random(t, rows, cols, t->precision, -0.03F, 0.03F));
}

/* Forward, an MLP's first product; backward, its second product's input gradient. */
void time_linear_swiglu(Timing *t, const Problem *p) {
    const int64_t inner = p->out_width;
    const Matrix x = timing_activation(t, p->width), both = timing_output(t, 2 * inner, t->precision);
    Activate a = {ACT_SILU, .x = matrix_columns(both, 0, inner), .up = matrix_columns(both, inner, inner)};
    a.y = timing_output(t, inner, t->precision);
    const LinearActivate forward = {{x, random_weight(t, FORWARD, 2 * inner, p->width), both, .transpose_b = true}, a};
    t->cost[BACKWARD].flops = 2.0 * (double)t->tokens * (double)p->width * (double)inner;
    t->cost[FORWARD].flops = 2 * t->cost[BACKWARD].flops;
    TIME_FUSED(t, FORWARD, linear_activate, &forward);

    const Matrix d_both = timing_gradient(t, timing_moves(t, BACKWARD, both));
    a.dx = matrix_columns(d_both, 0, inner);
    a.d_up = matrix_columns(d_both, inner, inner);
    a.y_again = timing_moves(t, BACKWARD, a.y);
    const LinearActivate backward = {{x, random_weight(t, BACKWARD, p->width, inner)}, a};
    TIME_FUSED(t, BACKWARD, linear_activate_backward, &backward);
}

/* With both gradients, which are part of the one pass. */
void time_linear_loss(Timing *t, const Problem *p) {
    LinearLoss l = {timing_activation(t, p->width), random_weight(t, FORWARD, p->out_width, p->width)};
    l.labels = random_ids(t, p->out_width);
    l.logprob = timing_floats(t, t->tokens, 0, 0);
    l.d_logprob = timing_floats(t, t->tokens, -1, -1);
    l.logits = timing_random(t, t->tokens, p->out_width, t->precision, 0, 0);
    l.dx = timing_output(t, p->width, t->precision);
    l.d_weight = timing_moves(t, FORWARD, timing_random(t, p->out_width, p->width, DTYPE_F32, 0, 0));
    t->cost[FORWARD].flops = 6.0 * (double)t->tokens * (double)p->width * (double)p->out_width;
    TIME_FUSED(t, FORWARD, linear_loss, &l);
}
