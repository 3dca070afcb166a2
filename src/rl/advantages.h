/* From rewards to the advantage of each token. */
#pragma once

#include "rl/loss.h"

typedef enum Estimator { ESTIMATOR_GROUP, ESTIMATOR_REINFORCE, ESTIMATOR_REINFORCE_BASELINE } Estimator;

typedef struct AdvantageRule {
    Estimator estimator; /* GRPO and GSPO have the first */
    bool centres, scales, whitens;
    double kl_weight; /* other than 0, it needs reference_logprobs and old ones */
    double discount;
} AdvantageRule;

bool advantage_rule_resolve(const Options *options, AdvantageRule *rule, Error *err);

/* With n - 1; 0 for one sample. */
double reward_deviation(const Sample *samples, int64_t count);

/* Fills the `advantages` of the responses to one prompt. */
void group_advantages(const AdvantageRule *rule, const PolicyLoss *loss, Sample *group, int64_t count);

/* Whitening, where the rule asks for it, takes the moments of all the learnt tokens of a rollout. */
typedef enum Moment { MOMENT_COUNT, MOMENT_SUM, MOMENT_SQUARES, MOMENTS } Moment;

void advantages_add_moments(const Sample *samples, int64_t count, double moments[MOMENTS]);
void advantages_whiten(Sample *samples, int64_t count, const double moments[MOMENTS]);
