#include "rl/advantages.h"

#include <math.h>
#include <string.h>

#include "base/log.h"

/* Against a division by 0. */
static const double deviation_epsilon = 1e-6, variance_epsilon = 1e-8;

bool advantage_rule_resolve(const Options *options, AdvantageRule *rule, Error *err) {
    const char *name = options_text(options, "advantage-estimator");
    if (strcmp(name, "ppo") == 0) {
        return user_error(err, "--advantage-estimator ppo needs a critic, which braid does not train.\n"
                               "Choose grpo, gspo, reinforce_plus_plus or reinforce_plus_plus_baseline.");
    }
    *rule = (AdvantageRule){.whitens = options_switch(options, "normalize-advantages"),
                            .discount = options_number(options, "gamma")};
    if (strcmp(name, "reinforce_plus_plus") == 0) rule->estimator = ESTIMATOR_REINFORCE;
    if (strcmp(name, "reinforce_plus_plus_baseline") == 0) rule->estimator = ESTIMATOR_REINFORCE_BASELINE;
    const bool by_group = rule->estimator == ESTIMATOR_GROUP;
    rule->centres = rule->estimator != ESTIMATOR_REINFORCE && !options_switch(options, "disable-rewards-normalization");
    rule->scales = rule->centres && by_group && !options_switch(options, "disable-grpo-std-normalization");
    rule->kl_weight = by_group ? 0 : options_number(options, "kl-coef");
    if (by_group && options_number(options, "kl-coef") != 0)
        log_warning("--kl-coef has no effect under %s. For a KL term, pass --use-kl-loss and --kl-loss-coef.", name);
    if (rule->estimator != ESTIMATOR_REINFORCE && rule->discount != 1)
        log_warning("--gamma has no effect under %s.", name);
    if (by_group || rule->whitens) return true;
    rule->whitens = true;
    return !options_given(options, "normalize-advantages") ||
           user_error(err, "--advantage-estimator %s needs --normalize-advantages.", name);
}

/* Measured from the first, so that equal rewards have exactly their own mean. */
static double mean_reward(const Sample *samples, int64_t count) {
    double sum = 0;
    for (int64_t i = 0; i < count; i++) sum += samples[i].reward - samples[0].reward;
    return samples[0].reward + sum / (double)count;
}

double reward_deviation(const Sample *samples, int64_t count) {
    const double mean = mean_reward(samples, count);
    double squares = 0;
    for (int64_t i = 0; i < count; i++) squares += (samples[i].reward - mean) * (samples[i].reward - mean);
    return sqrt(squares / (double)max_i64(count - 1, 1));
}

static double kl_penalty(const AdvantageRule *rule, const PolicyLoss *loss, const Sample *s, int64_t t) {
    if (rule->kl_weight == 0) return 0;
    return rule->kl_weight * kl_estimate(loss->kl, (double)policy_old_logprobs(loss, s)[t] - s->reference_logprobs[t]);
}

/* The reward falls on the last learnt token. */
static void fill_returns(const AdvantageRule *rule, const PolicyLoss *loss, const Sample *s) {
    double later = 0, unpaid = s->reward;
    for (int64_t t = s->response_length - 1; t >= 0; t--) {
        later = rule->discount * later - kl_penalty(rule, loss, s, t);
        if (sample_learns(s, t)) {
            later += unpaid;
            unpaid = 0;
        }
        s->advantages[t] = (float)later;
    }
}

void group_advantages(const AdvantageRule *rule, const PolicyLoss *loss, Sample *group, int64_t count) {
    const double mean = rule->centres ? mean_reward(group, count) : 0;
    const double scale = rule->scales ? reward_deviation(group, count) + deviation_epsilon : 1;
    for (const Sample *s = group; s < group + count; s++) {
        if (rule->estimator == ESTIMATOR_REINFORCE) {
            fill_returns(rule, loss, s);
            continue;
        }
        for (int64_t t = 0; t < s->response_length; t++)
            s->advantages[t] = (float)((s->reward - mean) / scale - kl_penalty(rule, loss, s, t));
    }
}

void advantages_add_moments(const Sample *samples, int64_t count, double moments[MOMENTS]) {
    for (const Sample *s = samples; s < samples + count; s++) {
        for (int64_t t = 0; t < s->response_length; t++) {
            if (!sample_learns(s, t)) continue;
            moments[MOMENT_COUNT]++;
            moments[MOMENT_SUM] += s->advantages[t];
            moments[MOMENT_SQUARES] += (double)s->advantages[t] * s->advantages[t];
        }
    }
}

void advantages_whiten(Sample *samples, int64_t count, const double moments[MOMENTS]) {
    const double tokens = moments[MOMENT_COUNT], mean = moments[MOMENT_SUM] / fmax(tokens, 1);
    const double variance = fmax(moments[MOMENT_SQUARES] - tokens * mean * mean, 0) / fmax(tokens - 1, 1);
    for (const Sample *s = samples; s < samples + count; s++) {
        for (int64_t t = 0; t < s->response_length; t++)
            s->advantages[t] = (float)((s->advantages[t] - mean) / sqrt(variance + variance_epsilon));
    }
}
