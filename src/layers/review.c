/* What the layers' reviews of a step share. */
#include <math.h>

#include "graph/ops/scan.h"
#include "layers/layer.h"

const void *review_statistic(const Review *review, const char *name) {
    return buffers_statistic(review->buffers, arena_printf(review->arena, "%s.%s", review->place.name, name));
}

Param *review_param(const Review *review, const char *name) {
    return params_find(review->params, arena_printf(review->arena, "%s.%s", review->place.name, name));
}

void review_scan(const Review *review, const char *scope) {
    const double *sums = review_statistic(review, arena_printf(review->arena, "%s." SCAN_STATISTIC, scope));
    if (!sums || !review->layer_metrics) return;
    json_set_number(review->layer_metrics, "gate_decay", sums[SUM_DECAYS] / sums[SUM_TOKENS]);
    json_set_number(review->layer_metrics, "state_norm", sqrt(sums[SUM_STATE_SQUARES] / sums[SUM_STATES]));
}
