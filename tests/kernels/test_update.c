/* The kernels that update weights. Their arrays are aligned and have no stride. */
#include <math.h>

#include "kernels/harness.h"

typedef enum Copy {
    COPY_NONE,
    COPY_NARROW,       /* stored at the trial's precision */
    COPY_BF16_IN_FP32, /* as on a host */
    COPY_FP16_IN_FP32,
} Copy;

/* The one length is the count. */
typedef struct UpdateCase {
    Case base;
    Copy copy;
    float spread;
    bool no_decay;
    float max_norm;
    double gradient_squares; /* 0: a norm of 2 after unscaling */
} UpdateCase;

static const UpdateCase squares_cases[] = {
    {{"one element", .lengths = {1}}},
    {{"an odd count", .lengths = {1027}}},
    {{"many blocks", .lengths = {300001}}},
    {{"scaled gradients", .lengths = {5000}}, .spread = 1e9F},
    {{"five million", .large = true, .lengths = {5000003}}},
};

static void run_sum_squares(Trial *t, const void *row) {
    const UpdateCase *c = row;
    SumSquares s = {.x = PARAMETER(t, "x", t->tokens, .spread = c->spread), .count = t->tokens};
    s.total = UPDATED(t, "total", 1, 1, STORED_FP64, .array = true, .mean = 100).data;
    LAUNCH(t, sum_squares, &s);
}

static WorkingCopy declare_copy(Trial *t, Copy copy, Spec spec) {
    spec.rows = 1;
    spec.cols = t->tokens;
    spec.storage = copy == COPY_NARROW ? STORED_AS_PRECISION : STORED_FP32;
    spec.array = true;
    spec.absent = copy == COPY_NONE;
    const Matrix stored = trial_operand(t, &spec);
    const DType precisions[] = {DTYPE_F32, t->precision, DTYPE_BF16, DTYPE_F16};
    return (WorkingCopy){stored.data, stored.dtype, precisions[copy]};
}

static const UpdateCase cast_cases[] = {
    {{"one element", .lengths = {1}}, COPY_NARROW},
    {{"an odd count", .lengths = {70003}}, COPY_NARROW},
    {{"bf16 in fp32", .lengths = {70003}}, COPY_BF16_IN_FP32},
    {{"fp16 in fp32", .lengths = {70003}}, COPY_FP16_IN_FP32},
    {{"fp16's subnormals", .lengths = {1027}}, COPY_NARROW, .spread = 1e-5F},
    {{"fp16's subnormals in fp32", .lengths = {1027}}, COPY_FP16_IN_FP32, .spread = 1e-5F},
};

static void run_cast(Trial *t, const void *row) {
    const UpdateCase *c = row;
    CastWeights w = {.master = PARAMETER(t, "master", t->tokens, .spread = c->spread), .count = t->tokens};
    w.working = declare_copy(t, c->copy, (Spec){"working", ROLE_OUTPUT, .accuracy = ACCURATE_EXACTLY});
    LAUNCH(t, cast_weights, &w);
}

static const UpdateCase adamw_cases[] = {
    {{"no working copy", .lengths = {1027}}},
    {{"one element", .lengths = {1}}, COPY_NARROW},
    {{"many blocks", .lengths = {70003}}, COPY_NARROW},
    {{"bf16 in fp32", .lengths = {1027}}, COPY_BF16_IN_FP32},
    {{"fp16 in fp32", .lengths = {1027}}, COPY_FP16_IN_FP32},
    {{"no decay", .lengths = {1027}}, .no_decay = true},
    {{"clipped", .lengths = {1027}}, .max_norm = 0.5F},
    {{"under the clip", .lengths = {1027}}, .max_norm = 5},
    {{"an infinite norm only clears", .lengths = {1027}}, COPY_NARROW, .max_norm = 1, .gradient_squares = INFINITY},
    {{"a norm of NaN only clears", .lengths = {1027}}, COPY_NARROW, .gradient_squares = NAN},
    {{"five million", .large = true, .lengths = {5000003}}},
};

static float fill_second_moment(const Case *row, uint64_t key, int64_t r, int64_t column) {
    return (float)(0.1 * random_uniform(key, (uint64_t)column));
}

/* The rate, the decay and eps are large, so that a fault in any of them shows in the master. */
static AdamW declare_adamw(Trial *t, const UpdateCase *c, Accuracy accuracy) {
    const UpdateScalars scalars = {
        .gradient_squares = c->gradient_squares == 0 ? 256 : c->gradient_squares,
        .gradient_scale = 0.125F,
        .max_norm = c->max_norm,
        .learning_rate = 0.05F,
        .weight_decay = 0.1F,
        .first_correction = (float)(1 - pow(0.9, 3)),
        .second_correction = (float)(1 - pow(0.95, 3)),
    };
    AdamW a = {trial_table(t, "scalars", &scalars, sizeof scalars), 0.9F, 0.95F, 1e-2F, 0.1F, 0.05F, !c->no_decay};
    a.count = t->tokens;
    a.master = FLOATS(t, "master", ROLE_UPDATED, 1, a.count, .accuracy = accuracy);
    a.gradient = FLOATS(t, "gradient", ROLE_UPDATED, 1, a.count, .spread = 8, .accuracy = ACCURATE_EXACTLY);
    a.m = FLOATS(t, "m", ROLE_UPDATED, 1, a.count, .spread = 0.3F, .accuracy = accuracy);
    a.v = FLOATS(t, "v", ROLE_UPDATED, 1, a.count, .fill = fill_second_moment, .accuracy = accuracy);
    return a;
}

static void run_adamw(Trial *t, const void *row) {
    const UpdateCase *c = row;
    const bool skipped = !isfinite(c->gradient_squares);
    AdamW a = declare_adamw(t, c, skipped ? ACCURATE_EXACTLY : ACCURATE_TO_FP32);

    /* A master that differs in its last bit may round the other way, so the copy is held to the trial's own master. */
    CastWeights cast = {a.master, .count = a.count};
    cast.working =
        declare_copy(t, skipped ? COPY_NONE : c->copy, (Spec){"rounded master", ROLE_OUTPUT, .unchecked = true});
    a.working = declare_copy(
        t, c->copy, (Spec){"working", ROLE_UPDATED, .accuracy = ACCURATE_EXACTLY, .same_as = cast.working.data});
    LAUNCH(t, adamw, &a);
    if (cast.working.data) {
        LAUNCH(t, cast_weights, &cast);
    }
}

int main(void) {
    const Suite suites[] = {
        {"sum_squares", run_sum_squares, ROWS(squares_cases), .fp32_only = true},
        {"cast_weights", run_cast, ROWS(cast_cases)},
        {"adamw", run_adamw, ROWS(adamw_cases)},
    };
    return run_suites(suites, COUNT(suites));
}
