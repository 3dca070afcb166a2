/* Dense products, and the column sums that go with their biases. */
#include "kernels/harness.h"

/* How a linear layer uses the product. */
typedef enum Form {
    FORWARD,         /* a b^T */
    INPUT_GRADIENT,  /* a b */
    WEIGHT_GRADIENT, /* a^T b */
    BOTH_TRANSPOSED,
} Form;

/* The tokens are the rows of a. */
typedef struct MatmulCase {
    Case base;
    Form form;
    int64_t a_cols, c_cols;
    bool bias, accumulate, fp32_result, addend;
    int further; /* the tokens are then the rows of all of a's matrices */
} MatmulCase;

/* clang-format off */
static const MatmulCase matmul_cases[] = {
    {{"forward", LAYOUT_DENSE, .lengths = {65}}, FORWARD, 64, 96},
    {{"forward, a bias", .lengths = {129}}, FORWARD, 72, 40, .bias = true},
    {{"forward, a bias and an fp32 result", .lengths = {63}}, FORWARD, 64, 48, .bias = true, .fp32_result = true},
    {{"forward, one row", .lengths = {1}}, FORWARD, 256, 300, .bias = true},
    {{"forward, one column", .lengths = {70}}, FORWARD, 48, 1},
    {{"forward, an inner size of 1", .lengths = {70}}, FORWARD, 1, 33},
    {{"forward, odd sizes", LAYOUT_DENSE, .lengths = {37}}, FORWARD, 13, 7, .bias = true},
    {{"forward, several tiles each way", .lengths = {530}}, FORWARD, 24, 600, .bias = true},
    {{"forward, 50257 words", LAYOUT_DENSE, .lengths = {3}}, FORWARD, 16, 50257},
    {{"input gradient", .lengths = {127}}, INPUT_GRADIENT, 96, 64},
    {{"input gradient, accumulated", .lengths = {300}}, INPUT_GRADIENT, 40, 270, .accumulate = true},
    {{"input gradient, 50257 words", LAYOUT_DENSE, .lengths = {3}}, INPUT_GRADIENT, 50257, 16},
    {{"weight gradient", .lengths = {200}}, WEIGHT_GRADIENT, 96, 64, .accumulate = true, .fp32_result = true},
    {{"weight gradient, written", .lengths = {30}}, WEIGHT_GRADIENT, 300, 270, .fp32_result = true},
    {{"weight gradient, one token", .lengths = {1}}, WEIGHT_GRADIENT, 24, 17, .accumulate = true, .fp32_result = true},
    {{"weight gradient, cut along the tokens", .lengths = {1501}}, WEIGHT_GRADIENT, 70, 51, .accumulate = true,
     .fp32_result = true},
    {{"input gradient, cut along the outputs", .lengths = {67}}, INPUT_GRADIENT, 1501, 50},
    {{"forward, large enough for a CPU's quicker methods", .lengths = {130}, .rewrite = {70, 130}}, FORWARD, 100, 98,
     .bias = true},
    {{"weight gradient, as large", .lengths = {120}}, WEIGHT_GRADIENT, 97, 101, .accumulate = true, .fp32_result = true},
    {{"both transposed", .lengths = {50}}, BOTH_TRANSPOSED, 33, 40},
    {{"an addend", .lengths = {70}}, INPUT_GRADIENT, 70, 48, .addend = true},
    {{"an addend, cut along the outputs", .lengths = {67}}, INPUT_GRADIENT, 1501, 50, .addend = true},
    {{"a stack", LAYOUT_DENSE, .lengths = {3 * 32}}, FORWARD, 64, 32, .further = 2},
    {{"a stack, transposed", .lengths = {4 * 40}}, WEIGHT_GRADIENT, 24, 24, .further = 3},
    {{"a stack of odd sizes, with an addend", LAYOUT_DENSE, .lengths = {5 * 7}}, INPUT_GRADIENT, 7, 13, .addend = true,
     .further = 4},
    {{"a stack of single rows, with an addend", LAYOUT_DENSE, .lengths = {3}}, INPUT_GRADIENT, 1, 32, .addend = true,
     .further = 2},
    {{"a stack with an addend, each operand misaligned", LAYOUT_EACH_MISALIGNED, .lengths = {2 * 32}}, INPUT_GRADIENT,
     32, 48, .addend = true, .further = 1},
    {{"a stack of experts, with an addend", LAYOUT_DENSE, .large = true, .lengths = {8 * 256}}, INPUT_GRADIENT, 256, 512,
     .addend = true, .further = 7},
    {{"forward, misaligned", LAYOUT_MISALIGNED, .lengths = {65}}, FORWARD, 64, 48, .bias = true},
    {{"weight gradient, misaligned", LAYOUT_MISALIGNED, .lengths = {65}}, WEIGHT_GRADIENT, 64, 48, .accumulate = true,
     .fp32_result = true},
    {{"each operand misaligned", LAYOUT_EACH_MISALIGNED, .lengths = {32}}, FORWARD, 64, 48, .bias = true},
    {{"rewritten from token 20", .lengths = {40}, .rewrite = {20, 40}}, FORWARD, 64, 48},
    {{"forward, offsets past 2^31", LAYOUT_HUGE, .lengths = {1100}}, FORWARD, 32, 48},
    {{"weight gradient, offsets past 2^31", LAYOUT_HUGE, .lengths = {1100}}, WEIGHT_GRADIENT, 32, 48,
     .accumulate = true, .fp32_result = true},
    {{"forward, a layer's size", LAYOUT_DENSE, .large = true, .lengths = {512}}, FORWARD, 1024, 768},
    {{"weight gradient, a long sum", LAYOUT_DENSE, .large = true, .lengths = {8192}}, WEIGHT_GRADIENT, 128, 64,
     .accumulate = true, .fp32_result = true},
};
/* clang-format on */

static void run_matmul(Trial *t, const void *row) {
    const MatmulCase *c = row;
    Matmul m = {
        .transpose_a = c->form == WEIGHT_GRADIENT || c->form == BOTH_TRANSPOSED,
        .transpose_b = c->form == FORWARD || c->form == BOTH_TRANSPOSED,
        .accumulate = c->accumulate,
        .product_factor = 2.5F,
        .addend_factor = -3,
        .further = c->further,
    };
    const int64_t count = c->further + 1, a_rows = t->tokens / count;
    const int64_t inner = m.transpose_a ? a_rows : c->a_cols, c_rows = count * (m.transpose_a ? c->a_cols : a_rows);
    m.a = INPUT(t, "a", t->tokens, c->a_cols);
    m.b =
        INPUT(t, "b", count * (m.transpose_b ? c->c_cols : inner), m.transpose_b ? inner : c->c_cols, .spread = 0.25F);
    m.bias = PARAMETER(t, "bias", c->c_cols, .absent = !c->bias);
    m.c = OPERAND(t, "c", c->accumulate ? ROLE_UPDATED : ROLE_OUTPUT, c_rows, c->c_cols,
                  c->fp32_result ? STORED_FP32 : STORED_AS_PRECISION,
                  .accuracy = c->fp32_result ? ACCURATE_TO_FP32 : ACCURATE_TO_PRECISION);
    m.addend = INPUT(t, "addend", c_rows, c->c_cols, .absent = !c->addend);
    Matrix *const stacked[] = {&m.a, &m.b, &m.c, &m.addend};
    for (size_t i = 0; i < COUNT(stacked); i++) stacked[i]->rows /= count;
    LAUNCH(t, matmul, &m);
}

typedef struct ColumnSumCase {
    Case base;
    int64_t width;
} ColumnSumCase;

static const ColumnSumCase column_sum_cases[] = {
    {{"one token", .lengths = {1}}, 64},
    {{"an odd width", LAYOUT_DENSE, .lengths = {129}}, 37},
    {{"wide", .lengths = {65}}, 2056},
    {{"long", .lengths = {5000}}, 24},
    {{"each operand misaligned", LAYOUT_EACH_MISALIGNED, .lengths = {63}}, 64},
    {{"offsets past 2^31", LAYOUT_HUGE, .lengths = {1100}}, 64},
};

static void run_column_sum(Trial *t, const void *row) {
    const ColumnSumCase *c = row;
    ColumnSum s = {.x = INPUT(t, "x", t->tokens, c->width)};
    s.sums = FLOATS(t, "sums", ROLE_UPDATED, 1, c->width, .accuracy = ACCURATE_TO_FP32);
    LAUNCH(t, column_sum, &s);
}

int main(void) {
    const Suite suites[] = {
        {"matmul", run_matmul, ROWS(matmul_cases)},
        {"column_sum", run_column_sum, ROWS(column_sum_cases)},
    };
    return run_suites(suites, COUNT(suites));
}
