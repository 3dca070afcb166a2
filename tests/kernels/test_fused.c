/* Products with a fused epilogue. A back end that does not take a case runs its parts, as the reference does. */
#include <math.h>

#include "kernels/harness.h"

#define LAUNCH_OR_PARTS(t, name, parts, operands)                                                                      \
    for (Call call = {.kernel = #name}; trial_advance(t, &call, true);)                                                \
        if (!(t)->device->kernels->name || !(t)->device->kernels->name(&call.launch, operands))                        \
    parts(&call.launch, operands)

/* Memory whose values are the kernel's own business. */
static Matrix workspace_like(Trial *t, const char *name, Matrix model, int64_t cols) {
    const int64_t stride = round_up(cols, 8);
    void *memory = trial_opaque(t, name, (size_t)(model.rows * stride) * dtype_size(model.dtype));
    return (Matrix){memory, model.rows, cols, stride, model.dtype};
}

typedef struct SwigluCase {
    Case base;
    int64_t width, inner;
    bool no_y;
} SwigluCase;

static const SwigluCase swiglu_cases[] = {
    {{"whole tiles", LAYOUT_DENSE, .lengths = {256}}, 64, 192},
    {{"a part of a tile each way, and of a step along the sum", .lengths = {300}}, 72, 40},
    {{"without the activation's output", .lengths = {257}}, 16, 104, .no_y = true},
    {{"rewritten from token 200", .lengths = {260}, .rewrite = {200, 260}}, 16, 16},
    {{"offsets past 2^31", LAYOUT_HUGE, .lengths = {1100}}, 16, 16},
    {{"several tiles for each warpgroup", .large = true, .lengths = {257}}, 24, 9000},
    {{"two bands of rows, and more steps than stages", .large = true, .lengths = {4200}}, 1000, 72},
};

static void swiglu_parts(Launch *launch, const LinearActivate *op) {
    launch->device->kernels->matmul(launch, &op->product);
    if (op->activate.y.data) launch->device->kernels->activate(launch, &op->activate);
}

static void swiglu_backward_parts(Launch *launch, const LinearActivate *op) {
    launch->device->kernels->matmul(launch, &op->product);
    launch->device->kernels->activate_backward(launch, &op->activate);
}

static void run_swiglu(Trial *t, const void *row) {
    const SwigluCase *c = row;
    const float spread = 1 / sqrtf((float)c->width);
    LinearActivate f = {.product.transpose_b = true, .activate.function = ACT_SILU};
    f.product.a = INPUT(t, "x", t->tokens, c->width);
    f.product.b = INPUT(t, "first weight", 2 * c->inner, c->width, .spread = spread);
    f.product.c = OUTPUT(t, "gate and up", t->tokens, 2 * c->inner);
    f.activate.x = matrix_columns(f.product.c, 0, c->inner);
    f.activate.up = matrix_columns(f.product.c, c->inner, c->inner);
    f.activate.y = OUTPUT(t, "y", t->tokens, c->inner, .absent = c->no_y);
    LAUNCH_OR_PARTS(t, linear_activate, swiglu_parts, &f);

    LinearActivate b = {.activate = f.activate};
    b.product.a = INPUT(t, "d_out", t->tokens, c->width);
    b.product.b = INPUT(t, "second weight", c->width, c->inner, .spread = spread);
    b.product.c = b.activate.dy = workspace_like(t, "dy", b.product.a, c->inner);
    b.activate.dx = OUTPUT(t, "d_gate", t->tokens, c->inner);
    b.activate.d_up = OUTPUT(t, "d_up", t->tokens, c->inner);
    if (!c->no_y) b.activate.y_again = OUTPUT_AGAIN(t, "y again", f.activate.y);
    LAUNCH_OR_PARTS(t, linear_activate_backward, swiglu_backward_parts, &b);
}

typedef struct LossCase {
    Case base;
    int64_t width, vocabulary;
    bool overwrite, no_dx;
    float peak; /* above 0: x has one such value a row, so that logits are large, yet exact in 16 bits */
} LossCase;

static const LossCase loss_cases[] = {
    {{"whole tiles", LAYOUT_DENSE, .lengths = {256}}, 64, 192},
    {{"an odd vocabulary, and a part of a tile each way", .lengths = {37}}, 72, 1001},
    {{"one token, and fewer words than a slice", .lengths = {1}}, 16, 5},
    {{"the gradient is overwritten", .lengths = {70}}, 32, 300, .overwrite = true},
    {{"a frozen head", .frozen = true, .lengths = {70}}, 32, 300},
    {{"nothing below the head learns", .lengths = {70}}, 32, 300, .no_dx = true},
    {{"losses up to 50", .lengths = {70}}, 16, 500, .peak = 8},
    {{"losses of hundreds, whose exponentials overflow against the label", .lengths = {70}}, 16, 500, .peak = 128},
    {{"several tiles for each warpgroup", .large = true, .lengths = {257}}, 24, 14000},
    {{"more steps than stages", .large = true, .lengths = {70}}, 1000, 400},
};

static float fill_peak(const Case *row, uint64_t key, int64_t r, int64_t column) {
    const LossCase *c = (const LossCase *)row;
    return column == r % c->width ? c->peak : 0;
}

static void loss_parts(Launch *launch, const LinearLoss *op) {
    const Kernels *k = launch->device->kernels;
    k->matmul(launch, &(Matmul){op->x, op->weight, op->logits, .transpose_b = true});
    k->token_loss(launch, &(TokenLoss){op->logits, 1, op->labels, op->logprob, .d_logprob = op->d_logprob});
    if (op->dx.data) k->matmul(launch, &(Matmul){op->logits, op->weight, op->dx});
    if (!op->d_weight.data) return;
    k->matmul(launch, &(Matmul){op->logits, op->x, op->d_weight, .transpose_a = true, .accumulate = !op->overwrite});
}

static void run_loss(Trial *t, const void *row) {
    const LossCase *c = row;
    const bool peaked = c->peak > 0;
    LinearLoss l = {.overwrite = c->overwrite};
    l.x = INPUT(t, "x", t->tokens, c->width, .fill = peaked ? fill_peak : NULL);
    l.weight = INPUT(t, "weight", c->vocabulary, c->width, .spread = peaked ? 1 : 1 / sqrtf((float)c->width),
                     .on_grid = peaked);
    l.labels = trial_ids(t, "labels", (int32_t)c->vocabulary);
    l.d_logprob = PARAMETER(t, "d_logprob", t->tokens);
    l.logprob =
        FLOATS(t, "logprob", ROLE_OUTPUT, 1, t->tokens, .accuracy = peaked ? ACCURATE_TO_FP32 : ACCURATE_TO_PRECISION);
    l.logits = workspace_like(t, "logits", l.x, c->vocabulary);
    l.dx = OUTPUT(t, "dx", t->tokens, c->width, .absent = c->no_dx);
    l.d_weight = OPERAND(t, "d_weight", c->overwrite ? ROLE_OUTPUT : ROLE_UPDATED, c->vocabulary, c->width, STORED_FP32,
                         .spread = 0.05F, .absent = c->base.frozen);
    LAUNCH_OR_PARTS(t, linear_loss, loss_parts, &l);
}

int main(void) {
    const Suite suites[] = {
        {"linear_activate", run_swiglu, ROWS(swiglu_cases)},
        {"linear_loss", run_loss, ROWS(loss_cases)},
    };
    return run_suites(suites, COUNT(suites));
}
