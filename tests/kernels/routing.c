#include "kernels/routing.h"

SortPairs sorted_pairs(Trial *t, int experts, int top_k, Chooser choose, bool counts_load) {
    SortPairs s = {t->tokens * top_k, experts};
    s.chosen = INTEGERS(t, "chosen", ROLE_INPUT, t->tokens, top_k, .fill = choose);
    s.starts = INTEGERS(t, "starts", ROLE_OUTPUT, 1, experts + 1);
    s.pair_at = INTEGERS(t, "pair_at", ROLE_OUTPUT, 1, s.pairs);
    s.place_of = INTEGERS(t, "place_of", ROLE_OUTPUT, 1, s.pairs);
    s.load = INTEGERS(t, "load", ROLE_UPDATED, 1, experts, .mean = 1000, .spread = 100, .absent = !counts_load);
    LAUNCH(t, sort_pairs, &s);
    return s;
}

Matrix weight_gradient(Trial *t, const char *name, Matrix weight, bool overwrite) {
    return OPERAND(t, name, overwrite ? ROLE_OUTPUT : ROLE_UPDATED, .storage = STORED_FP32, .absent = t->row->frozen,
                   .spread = 0.25F, .is_gradient = true, .primal = weight.data);
}
