#include "kernels/reference/reference.h"

static double per_token(double value, double tokens) {
    return tokens > 0 ? value / tokens : 0;
}

void reference_balance(Launch *launch, const Balance *b) {
    if (launch->measuring) return;
    const int64_t experts = b->pull.cols - 1;
    double *counts = new_doubles(b->tally.cols), *probabilities = counts + experts, *extras = probabilities + experts;
    for (int64_t r = 0; r < b->tally.rows; r++) {
        for (int64_t j = 0; j < b->tally.cols; j++) counts[j] += get(b->tally, r, j);
    }
    const double n = extras[TALLY_TOKENS], factor = (double)experts / b->top_k, scale = per_token(*b->scale, n);
    const float *a = b->coefficients;
    double terms[ROUTER_TERMS] = {
        [TERM_Z_LOSS] = extras[TALLY_Z_LOSS], [TERM_ENTROPY] = extras[TALLY_ENTROPY], [TERM_TOKENS] = n};
    if (n > 0) b->history[experts] += 1;
    for (int64_t e = 0; e < experts; e++) {
        b->history[e] += (float)counts[e];
        const double share = factor * per_token(counts[e], n);
        const double global_share = factor * per_token(per_token(b->history[e], b->history[experts]), n);
        terms[TERM_BALANCE] += share * probabilities[e];
        terms[TERM_GLOBAL_BALANCE] += global_share * probabilities[e];
        for (int64_t r = 0; r < b->tally.rows; r++) {
            const double row_share =
                factor * per_token(get(b->tally, r, e), get(b->tally, r, 2 * experts + TALLY_TOKENS));
            terms[TERM_ROW_BALANCE] += row_share * get(b->tally, r, experts + e);
            const double slope =
                a[TERM_BALANCE] * share + a[TERM_GLOBAL_BALANCE] * global_share + a[TERM_ROW_BALANCE] * row_share;
            put(b->pull, r, e, scale * slope);
        }
    }
    for (int64_t r = 0; r < b->tally.rows; r++) put(b->pull, r, experts, scale * a[TERM_Z_LOSS]);
    for (int i = 0; i < ROUTER_TERMS; i++) b->terms[i] = (float)(b->terms[i] + terms[i]);
    free(counts);
}
