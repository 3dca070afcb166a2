#include "kernels/reference/reference.h"

void reference_scan_tally(Launch *launch, const ScanTally *s) {
    if (launch->measuring) return;
    for (int64_t t = 0; t < s->borders.tokens; t++) {
        if (!s->is_real[t]) continue;
        for (int64_t j = 0; j < s->log_decay.cols; j++) {
            s->sums[SUM_DECAYS] += exp(get(s->log_decay, t, j)) / (double)s->log_decay.cols;
        }
        s->sums[SUM_TOKENS]++;
    }
    for (int32_t d = 0; d < s->borders.counts->documents; d++) {
        const int32_t slot = s->borders.documents[d].slot;
        if (slot < 0) continue;
        const float *state = s->states + slot * s->state_elements;
        for (int64_t i = 0; i < s->state_elements; i++) {
            s->sums[SUM_STATE_SQUARES] += (double)state[i] * state[i] / (double)s->state_elements;
        }
        s->sums[SUM_STATES]++;
    }
}
