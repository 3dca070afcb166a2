#include "rl/loss.h"

#include <math.h>

static const double largest_log_ratio = 20, largest_kl = 10;

/* A function's value, and its derivative by a token's log-probability. */
typedef struct Term {
    double value, slope;
} Term;

static double clamp(double x, double low, double high) {
    return fmin(fmax(x, low), high);
}

static double finite_or_zero(double x) {
    return isfinite(x) ? x : 0;
}

/* exp(x), with x held to a range in which it cannot overflow. */
static Term safe_exp(double x) {
    const double value = exp(clamp(x, -largest_log_ratio, largest_log_ratio));
    return (Term){value, fabs(x) <= largest_log_ratio ? value : 0};
}

/* `factor` multiplies the estimate before its last clamp. */
static Term kl_term(KlEstimator estimator, double x, Term factor) {
    Term kl = {x, 1};
    if (estimator == KL_K2) kl = (Term){x * x / 2, x};
    if (estimator == KL_K3) kl = (Term){expm1(-x) + x, -expm1(-x)};
    if (estimator == KL_LOW_VARIANCE) {
        const double held = clamp(x, -largest_log_ratio, largest_log_ratio);
        kl = (Term){expm1(-held) + held, held == x ? -expm1(-x) : 0};
    }
    kl = (Term){factor.value * kl.value, factor.value * kl.slope + factor.slope * kl.value};
    if (estimator != KL_LOW_VARIANCE || fabs(kl.value) <= largest_kl) return kl;
    return (Term){copysign(largest_kl, kl.value), 0};
}

double kl_estimate(KlEstimator estimator, double x) {
    return kl_term(estimator, x, (Term){1, 0}).value;
}

static const float *trainer_logprobs(const Sample *s) {
    return s->old_logprobs ? s->old_logprobs : s->logprobs;
}

const float *policy_old_logprobs(const PolicyLoss *loss, const Sample *s) {
    return loss->sampler_as_old ? s->sampler_logprobs : trainer_logprobs(s);
}

double policy_divisor(const PolicyLoss *loss, const Sample *samples, int64_t count) {
    int64_t divisor = 0;
    for (int64_t i = 0; i < count; i++) divisor += loss->per_token ? max_i64(sample_learnt_count(&samples[i]), 1) : 1;
    return (double)divisor;
}

/* One sample's part in a step. */
typedef struct Response {
    const PolicyLoss *loss;
    const Sample *sample;
    double share; /* of each learnt token in the step's averages */
    double mean_log_ratio;
    PolicyMetrics *metrics;
} Response;

static void note(const Response *r, PolicyMetric metric, double value) {
    r->metrics->means[metric] += r->share * value;
}

static double log_ratio(const Response *r, int64_t t) {
    return finite_or_zero((double)r->sample->logprobs[t] - policy_old_logprobs(r->loss, r->sample)[t]);
}

static Term clipped_objective(const Response *r, Term ratio, double advantage) {
    const PolicyLoss *loss = r->loss;
    Term term = {-ratio.value * advantage, -ratio.slope * advantage};
    const double cut = -clamp(ratio.value, 1 - loss->clip_low, 1 + loss->clip_high) * advantage;
    note(r, METRIC_CLIPPED, cut > term.value);
    if (cut > term.value) term = (Term){cut, 0};
    if (advantage >= 0) return term;
    if (loss->dual_clip > 0 && term.value > -loss->dual_clip * advantage)
        term = (Term){-loss->dual_clip * advantage, 0};
    const bool masked = loss->masks_off_policy && -r->mean_log_ratio > loss->off_policy_limit;
    note(r, METRIC_OFF_POLICY_MASKED, masked);
    return masked ? (Term){0, 0} : term;
}

/* Notes how far the trainer is from the sampler, and returns the token's weight. */
static double importance_weight(const Response *r, int64_t t) {
    const PolicyLoss *loss = r->loss;
    if (!r->sample->sampler_logprobs) return 1;
    const double gap = (double)trainer_logprobs(r->sample)[t] - r->sample->sampler_logprobs[t];
    note(r, METRIC_GAP, fabs(gap));
    note(r, METRIC_KL_TO_SAMPLER, kl_estimate(KL_LOW_VARIANCE, -gap));
    r->metrics->largest_gap = fmax(r->metrics->largest_gap, fabs(gap));
    if (loss->importance == IMPORTANCE_IGNORED) return 1;

    const double ratio = exp(gap), held = clamp(ratio, loss->importance_low, loss->importance_high);
    note(r, METRIC_IMPORTANCE, ratio);
    note(r, METRIC_IMPORTANCE_GAP, fabs(ratio - 1));
    note(r, METRIC_IMPORTANCE_CLIPPED, held != ratio);
    return held != ratio && loss->importance == IMPORTANCE_ZEROED_OUTSIDE ? 0 : held;
}

/* Returns the gradient of the KL term. */
static double add_kl(const Response *r, int64_t t) {
    const PolicyLoss *loss = r->loss;
    if (!loss->has_kl) return 0;
    const Term factor = loss->unbiased_kl ? safe_exp(log_ratio(r, t)) : (Term){1, 0};
    const Term kl = kl_term(loss->kl, (double)r->sample->logprobs[t] - r->sample->reference_logprobs[t], factor);
    note(r, METRIC_KL_TO_REFERENCE, kl.value);
    if (loss->kl_weight == 0) return 0;
    note(r, METRIC_LOSS, loss->kl_weight * kl.value);
    return r->share * loss->kl_weight * kl.slope;
}

static void add_policy_terms(const Response *r, float *d_logprobs) {
    const Sample *s = r->sample;
    const bool by_sequence = r->loss->sequence_ratios;
    const double learnt = (double)sample_learnt_count(s);
    double d_mean = 0, ratios = 0, squared_ratios = 0;
    for (int64_t t = 0; t < s->response_length; t++) {
        if (!sample_learns(s, t)) continue;
        const double difference = by_sequence ? r->mean_log_ratio : log_ratio(r, t);
        const Term ratio = safe_exp(difference), term = clipped_objective(r, ratio, finite_or_zero(s->advantages[t]));
        const double weight = importance_weight(r, t), gradient = r->share * weight * term.slope;
        note(r, METRIC_LOSS, weight * term.value);
        note(r, METRIC_POLICY_LOSS, weight * term.value);
        note(r, METRIC_KL_TO_OLD, -difference);
        note(r, METRIC_RATIO, ratio.value);
        ratios += ratio.value;
        squared_ratios += ratio.value * ratio.value;
        d_mean += gradient;
        d_logprobs[t] = (float)((by_sequence ? 0 : gradient) + add_kl(r, t));
    }
    if (learnt > 0) note(r, METRIC_EFFECTIVE_SAMPLES, ratios * ratios / squared_ratios);
    for (int64_t t = 0; by_sequence && t < s->response_length; t++) {
        if (sample_learns(s, t)) d_logprobs[t] += (float)(d_mean / learnt);
    }
}

void policy_loss_add(const PolicyLoss *loss, const Sample *s, double divisor, float *d_logprobs, float *d_entropies,
                     PolicyMetrics *metrics) {
    const double learnt = (double)max_i64(sample_learnt_count(s), 1);
    Response r = {loss, s, .share = 1 / (loss->per_token ? divisor : divisor * learnt), .metrics = metrics};
    const double entropy_weight = loss->supervised ? 0 : loss->entropy_weight;
    for (int64_t t = 0; t < s->response_length; t++) {
        d_logprobs[t] = d_entropies[t] = 0;
        if (!sample_learns(s, t)) continue;
        const double entropy = s->entropies ? s->entropies[t] : 0;
        note(&r, METRIC_ENTROPY, entropy);
        note(&r, METRIC_LOSS, loss->supervised ? -s->logprobs[t] : -entropy_weight * entropy);
        d_entropies[t] = (float)(-entropy_weight * r.share);
        if (loss->supervised) {
            d_logprobs[t] = (float)-r.share;
        } else {
            r.mean_log_ratio += log_ratio(&r, t) / learnt;
        }
    }
    if (!loss->supervised) add_policy_terms(&r, d_logprobs);
}

void policy_metrics_report(const PolicyLoss *loss, const PolicyMetrics *metrics, Json *line) {
    const bool policy = !loss->supervised, weighted = policy && loss->importance != IMPORTANCE_IGNORED;
    const double *means = metrics->means;
    const struct {
        const char *key;
        double value;
        bool applies;
    } rows[] = {
        {"loss", means[METRIC_LOSS], true},
        {"pg_loss", means[METRIC_POLICY_LOSS], policy},
        {"entropy", means[METRIC_ENTROPY], true},
        {"kl", means[loss->has_kl ? METRIC_KL_TO_REFERENCE : METRIC_KL_TO_OLD], policy},
        {"ppo_kl", means[METRIC_KL_TO_OLD], policy},
        {"clip_fraction", means[METRIC_CLIPPED], policy},
        {"ess_ratio", means[METRIC_EFFECTIVE_SAMPLES], policy},
        {"opsm_clipfrac", means[METRIC_OFF_POLICY_MASKED], policy && loss->masks_off_policy},
        {"logprob_gap_mean", means[METRIC_GAP], policy},
        {"logprob_gap_max", metrics->largest_gap, policy},
        {"train_rollout_kl", means[METRIC_KL_TO_SAMPLER], policy},
        {"ois", means[METRIC_RATIO], weighted},
        {"tis", means[METRIC_IMPORTANCE], weighted},
        {"tis_abs", means[METRIC_IMPORTANCE_GAP], weighted},
        {"tis_clipfrac", means[METRIC_IMPORTANCE_CLIPPED], weighted},
    };
    for (size_t i = 0; i < COUNT(rows); i++) {
        if (rows[i].applies) json_set_number(line, rows[i].key, rows[i].value);
    }
}

static KlEstimator read_kl_estimator(const Options *options) {
    if (options_is(options, "kl-loss-type", "k2")) return KL_K2;
    if (options_is(options, "kl-loss-type", "k3")) return KL_K3;
    return options_is(options, "kl-loss-type", "low_var_kl") ? KL_LOW_VARIANCE : KL_K1;
}

static bool read_importance(const Options *options, PolicyLoss *loss, Error *err) {
    const char *function = options_text(options, "custom-tis-function-path");
    if (function && !text_ends_with(function, "icepop_function")) {
        return user_error(err,
                          "--custom-tis-function-path is %s, but braid runs no Python function.\n"
                          "Name icepop_function, which is built in, or leave the flag out.",
                          function);
    }
    if (!options_switch(options, "use-tis")) return true;
    loss->importance = function ? IMPORTANCE_ZEROED_OUTSIDE : IMPORTANCE_TRUNCATED;
    loss->importance_low = options_number(options, "tis-clip-low");
    loss->importance_high = options_number(options, "tis-clip");
    if (loss->sampler_as_old)
        return user_error(err, "--use-tis and --use-rollout-logprobs correct the same gap.\nKeep one.");
    return loss->importance_low <= loss->importance_high ||
           user_error(err, "--tis-clip-low %g is above --tis-clip %g.", loss->importance_low, loss->importance_high);
}

/* A setting of a term that is off is refused, unless it is 0. */
static bool check_switches(const Options *options, Error *err) {
    static const char *const needs[][2] = {
        {"kl-loss-coef", "use-kl-loss"}, {"use-unbiased-kl", "use-kl-loss"},      {"tis-clip", "use-tis"},
        {"tis-clip-low", "use-tis"},     {"custom-tis-function-path", "use-tis"}, {"opsm-delta", "use-opsm"},
    };
    for (size_t i = 0; i < COUNT(needs); i++) {
        if (!options_given(options, needs[i][0]) || options_switch(options, needs[i][1])) continue;
        Json *value = options_value_json(options, needs[i][0]);
        const bool is_set = json_object_get_boolean(value);
        json_object_put(value);
        if (is_set)
            return user_error(err, "--%s has no effect without --%s.\nPass that too.", needs[i][0], needs[i][1]);
    }
    return true;
}

bool policy_loss_resolve(const Options *options, PolicyLoss *loss, Error *err) {
    *loss = (PolicyLoss){
        .supervised = options_is(options, "loss-type", "sft_loss"),
        .per_token = options_switch(options, "calculate-per-token-loss"),
        .sequence_ratios = options_is(options, "advantage-estimator", "gspo"),
        .clip_low = options_number(options, "eps-clip"),
        .clip_high = options_number(options, options_has(options, "eps-clip-high") ? "eps-clip-high" : "eps-clip"),
        .dual_clip = options_number(options, "eps-clip-c"),
        .masks_off_policy = options_switch(options, "use-opsm"),
        .off_policy_limit = options_number(options, "opsm-delta"),
        .entropy_weight = options_number(options, "entropy-coef"),
        .has_kl = options_switch(options, "use-kl-loss"),
        .unbiased_kl = options_switch(options, "use-unbiased-kl"),
        .kl_weight = options_number(options, "kl-loss-coef"),
        .kl = read_kl_estimator(options),
        .sampler_as_old = options_switch(options, "use-rollout-logprobs"),
    };
    if (loss->kl_weight != 0 && options_number(options, "kl-coef") != 0)
        return user_error(err, "--kl-coef and --kl-loss-coef would count the KL twice.\nKeep one.");
    return check_switches(options, err) && read_importance(options, loss, err);
}
