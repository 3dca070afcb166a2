/* The steps of experts with adapters: a grouped product, and the sum of a token's pairs. */
#include <math.h>

#include "kernels/routing.h"

typedef struct PairsCase {
    Case base;
    int experts, top_k;
    int64_t inputs, outputs;
    bool bias;       /* or for a sum, a base */
    bool unweighted; /* as when tokens are spread */
    int32_t padding; /* tokens at the end */
} PairsCase;

/* The first experts get the most, and the last none. */
static float fill_chosen(const Case *row, uint64_t key, int64_t token, int64_t choice) {
    const PairsCase *c = (const PairsCase *)row;
    const double u = random_uniform(key, (uint64_t)(token * c->top_k + choice));
    return token >= row->lengths[0] - c->padding ? NO_EXPERT : (float)floor(u * u * (c->experts - 1));
}

static const PairsCase product_cases[] = {
    {{"down to a rank", LAYOUT_DENSE, .lengths = {50}}, 4, 2, 64, 8},
    {{"up from a rank", .lengths = {50}}, 4, 2, 16, 136},
    {{"an expert across two blocks of places", .lengths = {200}}, 3, 2, 16, 8},
    {{"frozen, with a bias", .frozen = true, .lengths = {30}}, 3, 2, 32, 24, .bias = true},
    {{"odd sizes", LAYOUT_DENSE, .lengths = {30}}, 3, 2, 13, 3, .bias = true},
    {{"padding", .lengths = {30}}, 3, 2, 16, 16, .padding = 7},
    {{"each operand misaligned", LAYOUT_EACH_MISALIGNED, .lengths = {10}}, 2, 2, 16, 8},
    {{"whole panels", LAYOUT_DENSE, .large = true, .lengths = {700}}, 5, 2, 448, 320},
    {{"a layer's width and a rank", LAYOUT_DENSE, .large = true, .lengths = {700}}, 5, 2, 2688, 16},
};

static void run_product(Trial *t, const void *row) {
    const PairsCase *c = row;
    const SortPairs s = sorted_pairs(t, c->experts, c->top_k, fill_chosen, false);
    const bool padded = c->padding > 0;
    GroupedLinear op = {c->experts, s.starts};
    op.x = INPUT(t, "x", s.pairs, c->inputs);
    op.weight = INPUT(t, "weight", c->experts * c->outputs, c->inputs, .spread = 1 / sqrtf((float)c->inputs));
    op.bias = PARAMETER(t, "bias", op.weight.rows, .absent = !c->bias);
    op.y = OUTPUT(t, "y", s.pairs, c->outputs, .partial = padded);
    LAUNCH(t, grouped_linear, &op);
    op.dy = UPSTREAM(t, "dy", op.y.data);
    op.dx = GRADIENT(t, "dx", op.x.data, .partial = padded);
    op.d_weight = weight_gradient(t, "d_weight", op.weight, false);
    LAUNCH(t, grouped_linear_backward, &op);
}

static const PairsCase sum_cases[] = {
    {{"weighted, on a base", .lengths = {50}}, 4, 3, 264, .bias = true},
    {{"unweighted", LAYOUT_DENSE, .lengths = {50}}, 4, 2, 16, .unweighted = true},
    {{"padding and an odd width", LAYOUT_MISALIGNED, .lengths = {30}}, 3, 2, 13, .padding = 7},
    {{"offsets past 2^31", LAYOUT_HUGE, .lengths = {1100}}, 4, 1, 16},
};

static void run_sum(Trial *t, const void *row) {
    const PairsCase *c = row;
    const SortPairs s = sorted_pairs(t, c->experts, c->top_k, fill_chosen, false);
    SumPairs op = {c->top_k, s.place_of};
    op.weights = FLOATS(t, "weights", ROLE_INPUT, t->tokens, c->top_k, .absent = c->unweighted);
    op.terms = INPUT(t, "terms", s.pairs, c->inputs);
    op.base = INPUT(t, "base", t->tokens, c->inputs, .absent = !c->bias);
    op.y = OUTPUT(t, "y", t->tokens, c->inputs);
    LAUNCH(t, sum_pairs, &op);
    op.dy = UPSTREAM(t, "dy", op.y.data);
    op.d_terms = GRADIENT(t, "d_terms", op.terms.data, .partial = c->padding > 0);
    op.d_weights = GRADIENT(t, "d_weights", op.weights).data;
    LAUNCH(t, sum_pairs_backward, &op);
}

int main(void) {
    const Suite suites[] = {
        {"grouped_linear", run_product, ROWS(product_cases)},
        {"sum_pairs", run_sum, ROWS(sum_cases)},
    };
    return run_suites(suites, COUNT(suites));
}
