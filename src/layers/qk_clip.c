#include "layers/qk_clip.h"

#include <math.h>

#include "graph/ops/attention.h"

static const char metric[] = "max_attention_logit";

static float largest_of(const float *logits, int64_t count) {
    float largest = -INFINITY;
    for (int64_t i = 0; i < count; i++) largest = fmaxf(largest, logits[i]);
    return largest;
}

static void raise_metric(Json *metrics, float logit) {
    const Json *before = json_get(metrics, metric);
    if (before && json_object_get_double(before) >= logit) return;
    json_object_object_add(metrics, metric, json_new_float(logit));
}

static void clip_rows(const Review *review, const QkClip *clip, const ClippedRows *rows, const float *logits) {
    const double threshold = options_number(review->options, "qk-clip-threshold");
    const double alpha = options_number(review->options, "qk-clip-alpha");
    const double powers[] = {[CLIP_QUERIES] = alpha, [CLIP_KEYS] = 1 - alpha, [CLIP_ALONE] = 1};
    const int64_t members = clip->heads / clip->groups;
    Param *param = review_param(review, rows->param);
    bool changed = false;
    for (int64_t group = 0; group < clip->groups; group++) {
        const double largest = largest_of(logits + group * members, members);
        if (largest <= threshold) continue;
        const float factor = (float)pow(threshold / largest, powers[rows->share]);
        param_scale_rows(review->params, param, rows->first + group * rows->period, rows->count, factor);
        changed = true;
    }
    if (changed) param_refresh(review->params, param);
}

void review_logits(const Review *review, const QkClip *clip) {
    const float *logits = review_statistic(review, "self_attention." MAX_LOGIT_STATISTIC);
    if (!logits) return;
    const float largest = largest_of(logits, clip->heads);
    raise_metric(review->metrics, largest);
    if (review->layer_metrics) raise_metric(review->layer_metrics, largest);
    if (!review->updated || !options_switch(review->options, "qk-clip")) return;
    for (size_t i = 0; i < clip->count; i++) clip_rows(review, clip, &clip->rows[i], logits);
}
