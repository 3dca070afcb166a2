/* Joining a shared key to each head's own. */
#include "kernels/harness.h"

typedef struct JoinCase {
    Case base;
    int heads, own_dim, shared_dim;
} JoinCase;

static const JoinCase cases[] = {
    {{"DeepSeek's sizes", LAYOUT_DENSE, .lengths = {33}}, 8, 128, 64},
    {{"one element of each", LAYOUT_DENSE, .lengths = {1}}, 1, 1, 1},
    {{"parts that end inside a pack", .lengths = {65}}, 3, 13, 6},
    {{"more heads than are in flight", .lengths = {9}}, 7, 16, 8},
    {{"a head wider than a warp's packs", .lengths = {5}}, 2, 250, 70},
    {{"each operand misaligned", LAYOUT_EACH_MISALIGNED, .lengths = {9}}, 2, 32, 16},
    {{"offsets past 2^31", LAYOUT_HUGE, .lengths = {1100}}, 2, 16, 8},
};

static void run_join(Trial *t, const void *row) {
    const JoinCase *c = row;
    const int64_t heads = c->heads;
    JoinHeads j = {.heads = c->heads, .own_dim = c->own_dim, .shared_dim = c->shared_dim};
    j.own = INPUT(t, "own", t->tokens, heads * c->own_dim);
    j.shared = INPUT(t, "shared", t->tokens, c->shared_dim);
    j.y = OUTPUT(t, "y", t->tokens, heads * (c->own_dim + c->shared_dim), .accuracy = ACCURATE_EXACTLY);
    LAUNCH(t, join_heads, &j);
    j.dy = UPSTREAM(t, "dy", j.y.data);
    j.d_own = GRADIENT(t, "d_own", j.own.data, .accuracy = ACCURATE_EXACTLY);
    j.d_shared = GRADIENT(t, "d_shared", j.shared.data);
    LAUNCH(t, join_heads_backward, &j);
}

int main(void) {
    static const Suite suites[] = {{"join_heads", run_join, ROWS(cases)}};
    return run_suites(suites, COUNT(suites));
}
