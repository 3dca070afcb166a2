/* The policy loss, on the host: from a sample's log-probabilities to their gradients. docs/rl.md has the formulas. */
#pragma once

#include "options/options.h"
#include "rl/sample.h"

typedef enum KlEstimator { KL_K1, KL_K2, KL_K3, KL_LOW_VARIANCE } KlEstimator;

/* What becomes of exp(old - sampler's), the weight of a token. */
typedef enum Importance { IMPORTANCE_IGNORED, IMPORTANCE_TRUNCATED, IMPORTANCE_ZEROED_OUTSIDE } Importance;

typedef struct PolicyLoss {
    bool supervised;      /* the loss is -logprob, and only `per_token` applies */
    bool per_token;       /* averages are over the step's tokens, not over its responses' means */
    bool sequence_ratios; /* GSPO */
    double clip_low, clip_high;
    double dual_clip; /* 0: none */
    bool masks_off_policy;
    double off_policy_limit;
    double entropy_weight;
    bool has_kl, unbiased_kl; /* the first needs reference_logprobs */
    double kl_weight;
    KlEstimator kl;
    bool sampler_as_old;
    Importance importance; /* this and the last need sampler_logprobs */
    double importance_low, importance_high;
} PolicyLoss;

/* From the options, under miles' names. Refuses those that exclude each other. */
bool policy_loss_resolve(const Options *options, PolicyLoss *loss, Error *err);

typedef enum PolicyMetric {
    METRIC_LOSS,
    METRIC_POLICY_LOSS,
    METRIC_ENTROPY,
    METRIC_KL_TO_REFERENCE,
    METRIC_KL_TO_OLD,
    METRIC_CLIPPED,
    METRIC_EFFECTIVE_SAMPLES,
    METRIC_OFF_POLICY_MASKED,
    METRIC_RATIO,
    METRIC_GAP,
    METRIC_KL_TO_SAMPLER,
    METRIC_IMPORTANCE,
    METRIC_IMPORTANCE_GAP,
    METRIC_IMPORTANCE_CLIPPED,
    POLICY_METRICS,
} PolicyMetric;

/* Starts as zeros. Once all of a step's samples are added, these are its averages. */
typedef struct PolicyMetrics {
    double means[POLICY_METRICS];
    double largest_gap; /* between the trainer's and the sampler's log-probabilities */
} PolicyMetrics;

/* What the sums of a step of these samples are divided by. */
double policy_divisor(const PolicyLoss *loss, const Sample *samples, int64_t count);

/* Writes the gradients of the step's loss for one sample, and adds its share of the metrics. */
void policy_loss_add(const PolicyLoss *loss, const Sample *sample, double divisor, float *d_logprobs,
                     float *d_entropies, PolicyMetrics *metrics);

/* Adds the metrics that this loss has to a JSON object. */
void policy_metrics_report(const PolicyLoss *loss, const PolicyMetrics *metrics, Json *line);

/* The log-probabilities that ratios are taken against. */
const float *policy_old_logprobs(const PolicyLoss *loss, const Sample *sample);

/* The estimate from x = logprob - the reference's. */
double kl_estimate(KlEstimator estimator, double x);
