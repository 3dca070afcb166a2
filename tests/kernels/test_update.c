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
    double other_squares;    /* of the group that it is not in; 0: a norm of 8 */
    int group;               /* of the clip and of the rate */
    int64_t matrices;        /* Muon: how many the count is cut into */
    bool nesterov, no_gradient;
    bool no_master, leaves_gradient;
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
    CastWeights w = {.master = (float *)PARAMETER(t, "master", t->tokens, .spread = c->spread), .count = t->tokens};
    w.working = declare_copy(t, c->copy, (Spec){"working", ROLE_OUTPUT, .accuracy = ACCURATE_EXACTLY});
    LAUNCH(t, cast_weights, &w);
}

static const UpdateCase draw_cases[] = {
    {{"no working copy", .lengths = {1027}}},
    {{"both arrays", .lengths = {70003}}, COPY_NARROW},
    {{"no master", .lengths = {1027}}, COPY_NARROW, .no_master = true},
};

static void run_draw(Trial *t, const void *row) {
    const UpdateCase *c = row;
    DrawWeights d = {.weights.count = t->tokens, .key = 7, .deviation = 0.3F};
    d.weights.master =
        FLOATS(t, "master", ROLE_OUTPUT, 1, t->tokens, .absent = c->no_master, .accuracy = ACCURATE_TO_FP32);
    d.weights.working = declare_copy(t, c->copy, (Spec){"working", ROLE_OUTPUT});
    LAUNCH(t, draw_weights, &d);
}

static const UpdateCase adamw_cases[] = {
    {{"no working copy", .lengths = {1027}}},
    {{"one element", .lengths = {1}}, COPY_NARROW},
    {{"many blocks", .lengths = {70003}}, COPY_NARROW},
    {{"bf16 in fp32", .lengths = {1027}}, COPY_BF16_IN_FP32},
    {{"fp16 in fp32", .lengths = {1027}}, COPY_FP16_IN_FP32},
    {{"no decay", .lengths = {1027}}, .no_decay = true},
    {{"the gradient is left for the next step to overwrite", .lengths = {1027}}, .leaves_gradient = true},
    {{"clipped", .lengths = {1027}}, .max_norm = 0.5F},
    {{"under the clip", .lengths = {1027}}, .max_norm = 5},
    {{"an infinite norm only clears", .lengths = {1027}}, COPY_NARROW, .max_norm = 1, .gradient_squares = INFINITY},
    {{"a norm of NaN only clears", .lengths = {1027}}, COPY_NARROW, .gradient_squares = NAN},
    {{"the second clip and rate", .lengths = {1027}}, .max_norm = 1, .group = 1},
    {{"the other group's overflow only clears", .lengths = {1027}}, COPY_NARROW, .other_squares = INFINITY},
    {{"five million", .large = true, .lengths = {5000003}}},
};

static float fill_second_moment(const Case *row, uint64_t key, int64_t r, int64_t column) {
    return (float)(0.1 * random_uniform(key, (uint64_t)column));
}

static bool is_skipped(const UpdateCase *c) {
    return !isfinite(c->gradient_squares + c->other_squares);
}

static Accuracy accuracy_of(const UpdateCase *c) {
    return is_skipped(c) ? ACCURATE_EXACTLY : ACCURATE_TO_FP32;
}

/* The rate, the decay and eps are large, so that a fault in any of them shows in the master. */
static Update declare_update(Trial *t, const UpdateCase *c) {
    UpdateScalars scalars = {
        .gradient_scale = 0.125,
        .max_norm = c->max_norm,
        .learning_rates = {0.05F, 0.2F},
        .weight_decay = 0.1F,
        .first_correction = (float)(1 - pow(0.9, 3)),
        .second_correction = (float)(1 - pow(0.95, 3)),
    };
    scalars.gradient_squares[c->group] = c->gradient_squares == 0 ? 256 : c->gradient_squares;
    scalars.gradient_squares[1 - c->group] = c->other_squares == 0 ? 4096 : c->other_squares;
    return (Update){trial_table(t, "scalars", &scalars, sizeof scalars), c->group, c->group, !c->no_decay};
}

static float fill_zero(const Case *row, uint64_t key, int64_t r, int64_t column) {
    return 0;
}

static float *declare_gradient(Trial *t, const UpdateCase *c) {
    return FLOATS(t, "gradient", ROLE_UPDATED, 1, t->tokens, .spread = 8, .fill = c->no_gradient ? fill_zero : NULL,
                  .accuracy = ACCURATE_EXACTLY);
}

/* A master that differs in its last bit may round the other way, so the copy is held to the trial's own master, by the
 * cast that this returns. */
static CastWeights declare_weights(Trial *t, const UpdateCase *c, Update *update) {
    update->master = FLOATS(t, "master", ROLE_UPDATED, 1, t->tokens, .accuracy = accuracy_of(c));
    CastWeights cast = {update->master, .count = t->tokens};
    cast.working =
        declare_copy(t, is_skipped(c) ? COPY_NONE : c->copy, (Spec){"rounded master", ROLE_OUTPUT, .unchecked = true});
    update->working = declare_copy(
        t, c->copy, (Spec){"working", ROLE_UPDATED, .accuracy = ACCURATE_EXACTLY, .same_as = cast.working.data});
    return cast;
}

static void run_adamw(Trial *t, const void *row) {
    const UpdateCase *c = row;
    AdamW a = {declare_update(t, c), 0.9F, 0.95F, 1e-2F, 0.1F, 0.05F, .count = t->tokens};
    const CastWeights cast = declare_weights(t, c, &a.update);
    a.update.gradient = declare_gradient(t, c);
    a.m = FLOATS(t, "m", ROLE_UPDATED, 1, a.count, .spread = 0.3F, .accuracy = accuracy_of(c));
    a.v = FLOATS(t, "v", ROLE_UPDATED, 1, a.count, .fill = fill_second_moment, .accuracy = accuracy_of(c));
    a.leaves_gradient = c->leaves_gradient;
    LAUNCH(t, adamw, &a);
    LAUNCH(t, cast_weights, &cast);
}

static const UpdateCase muon_cases[] = {
    {{"one element", .lengths = {1}}, COPY_NARROW, .matrices = 1},
    {{"no working copy", .lengths = {1024}}, .matrices = 1},
    {{"many blocks", .lengths = {70003}}, COPY_NARROW, .matrices = 1, .nesterov = true},
    {{"odd matrices, each with its norm", .lengths = {7 * 35}}, COPY_BF16_IN_FP32, .matrices = 7, .nesterov = true},
    {{"matrices of several blocks", .lengths = {3 * 5001}}, COPY_NARROW, .matrices = 3, .no_decay = true},
    {{"the second clip and rate", .lengths = {1027}}, .matrices = 1, .max_norm = 1, .group = 1},
    {{"an expert that never had a token", .lengths = {64}}, .matrices = 2, .no_gradient = true},
    {{"a norm of NaN only clears", .lengths = {1026}}, COPY_NARROW, .matrices = 2, .gradient_squares = NAN},
    {{"so does the other group's overflow", .lengths = {1027}}, COPY_NARROW, .matrices = 1, .other_squares = INFINITY},
    {{"more packs than threads", .large = true, .lengths = {5000004}}, .matrices = 4},
};

static Muon declare_muon(Trial *t, const UpdateCase *c, Role role_of_x) {
    const Matrix x = OPERAND(t, "x", role_of_x, 1, t->tokens, .array = true);
    return (Muon){declare_update(t, c),
                  0.75F,
                  0.25F,
                  c->nesterov,
                  .scale = 3,
                  .x = x.data,
                  .x_dtype = x.dtype,
                  .matrices = c->matrices,
                  .matrix_elements = t->tokens / c->matrices};
}

static void run_muon_start(Trial *t, const void *row) {
    const UpdateCase *c = row;
    Muon m = declare_muon(t, c, ROLE_OUTPUT);
    m.update.gradient = declare_gradient(t, c);
    m.m = FLOATS(t, "m", ROLE_UPDATED, 1, t->tokens, .spread = 0.3F, .fill = c->no_gradient ? fill_zero : NULL,
                 .accuracy = accuracy_of(c));
    LAUNCH(t, muon_start, &m);
}

static void run_muon_finish(Trial *t, const void *row) {
    Muon m = declare_muon(t, row, ROLE_INPUT);
    const CastWeights cast = declare_weights(t, row, &m.update);
    LAUNCH(t, muon_finish, &m);
    LAUNCH(t, cast_weights, &cast);
}

int main(void) {
    const Suite suites[] = {
        {"sum_squares", run_sum_squares, ROWS(squares_cases), .fp32_only = true},
        {"cast_weights", run_cast, ROWS(cast_cases)},
        {"draw_weights", run_draw, ROWS(draw_cases)},
        {"adamw", run_adamw, ROWS(adamw_cases)},
        {"muon_start", run_muon_start, ROWS(muon_cases)},
        {"muon_finish", run_muon_finish, ROWS(muon_cases)},
    };
    return run_suites(suites, COUNT(suites));
}
