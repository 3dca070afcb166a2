/* A few operations for each expert and row: one thread does them. */
#include "kernels/cpu/cpu.h"

static float inverse(float count) {
    return count > 0 ? 1 / count : 0;
}

void cpu_balance(Launch *launch, const Balance *op) {
    const int64_t experts = op->pull.cols - 1;
    float *counts = scratch_floats(launch, op->tally.cols);
    if (launch->measuring) return;
    row_clear(counts, op->tally.cols);
    for (int64_t r = 0; r < op->tally.rows; r++) row_add(counts, float_row(op->tally, r), 1, op->tally.cols);
    const float *probabilities = counts + experts, *extras = probabilities + experts, *a = op->coefficients;
    const float n = extras[TALLY_TOKENS], spread = (float)experts / (float)op->top_k, scale = *op->scale * inverse(n);
    row_add(op->history, counts, 1, experts);
    op->history[experts] += n > 0 ? 1 : 0;

    const float factor = spread * inverse(n), global_factor = factor * inverse(op->history[experts]);
    op->terms[TERM_BALANCE] += factor * row_dot(counts, probabilities, experts);
    op->terms[TERM_GLOBAL_BALANCE] += global_factor * row_dot(op->history, probabilities, experts);
    op->terms[TERM_Z_LOSS] += extras[TALLY_Z_LOSS];
    op->terms[TERM_ENTROPY] += extras[TALLY_ENTROPY];
    op->terms[TERM_TOKENS] += n;
    for (int64_t r = 0; r < op->tally.rows; r++) {
        const float *row = float_row(op->tally, r), row_factor = spread * inverse(row[2 * experts + TALLY_TOKENS]);
        float *pull = float_row(op->pull, r);
        op->terms[TERM_ROW_BALANCE] += row_factor * row_dot(row, row + experts, experts);
        row_scale(pull, row, scale * a[TERM_ROW_BALANCE] * row_factor, experts);
        row_add(pull, counts, scale * a[TERM_BALANCE] * factor, experts);
        row_add(pull, op->history, scale * a[TERM_GLOBAL_BALANCE] * global_factor, experts);
        pull[experts] = scale * a[TERM_Z_LOSS];
    }
}
