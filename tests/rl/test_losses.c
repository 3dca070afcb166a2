/* Advantages, losses and their gradients, against the numbers of miles' own code. */
#include <math.h>

#include "kernels/kernels.h"
#include "rl/advantages.h"
#include "support/check.h"

enum { WORDS = 6, MOST_SAMPLES = 16, MOST_FLAGS = 16 };

static const double tolerance = 1e-5;

static Json *item(const Json *list, int64_t index) {
    return json_object_array_get_idx(list, (size_t)index);
}

static int64_t length_of(const Json *list) {
    return (int64_t)json_object_array_length(list);
}

static float *floats_of(Arena *arena, const Json *list) {
    float *values = ARENA_ARRAY(arena, float, length_of(list));
    for (int64_t i = 0; i < length_of(list); i++) values[i] = (float)json_object_get_double(item(list, i));
    return values;
}

/* Runs the head's kernel on a stored sample's logits. With gradients of its results, returns those of the logits. */
static float *run_head(Arena *arena, const Json *stored, double temperature, const Sample *sample,
                       const float *d_logprobs, const float *d_entropies) {
    const int64_t tokens = sample->response_length;
    float *logits = ARENA_ARRAY(arena, float, tokens *WORDS);
    int32_t *labels = ARENA_ARRAY(arena, int32_t, tokens);
    for (int64_t t = 0; t < tokens; t++) {
        memcpy(logits + t * WORDS, floats_of(arena, item(json_get(stored, "logits"), t)), WORDS * sizeof(float));
        labels[t] = json_object_get_int(item(json_get(stored, "tokens"), t));
    }
    Error err;
    Device *device = reference_device_open(&(DeviceRequest){.threads = 1}, &err);
    const TokenLoss head = {.logits = matrix_dense(logits, tokens, WORDS, DTYPE_F32),
                            .scale = (float)(1 / temperature),
                            .labels = labels,
                            .logprob = sample->logprobs,
                            .entropy = sample->entropies,
                            .d_logprob = d_logprobs,
                            .d_entropy = d_entropies};
    device->kernels->token_loss(&(Launch){device}, &head);
    device->close(device);
    return logits;
}

/* miles takes log-probabilities from Megatron's fused cross-entropy, which rounds its gradient to bf16. */
static const float *logit_gradients(Arena *arena, const Json *stored, double temperature, const Sample *sample,
                                    const float *d_logprobs, const float *d_entropies) {
    const float *zeros = ARENA_ARRAY(arena, float, sample->response_length);
    const float *by_logprobs = run_head(arena, stored, temperature, sample, d_logprobs, NULL);
    float *total = run_head(arena, stored, temperature, sample, zeros, d_entropies);
    for (int64_t i = 0; i < sample->response_length * WORDS; i++)
        total[i] += (float)(round_to_dtype((float)(by_logprobs[i] * temperature), DTYPE_BF16) / temperature);
    return total;
}

static Sample read_sample(Arena *arena, const Json *stored) {
    const int64_t tokens = length_of(json_get(stored, "tokens"));
    uint8_t *mask = ARENA_ARRAY(arena, uint8_t, tokens);
    for (int64_t t = 0; t < tokens; t++) mask[t] = (uint8_t)json_object_get_int(item(json_get(stored, "loss_mask"), t));
    return (Sample){
        .response_length = tokens,
        .mask = mask,
        .reward = json_object_get_double(json_get(stored, "reward")),
        .logprobs = ARENA_ARRAY(arena, float, tokens),
        .entropies = ARENA_ARRAY(arena, float, tokens),
        .old_logprobs = floats_of(arena, json_get(stored, "old_logprobs")),
        .sampler_logprobs = floats_of(arena, json_get(stored, "rollout_logprobs")),
        .reference_logprobs = floats_of(arena, json_get(stored, "ref_logprobs")),
        .advantages = ARENA_ARRAY(arena, float, tokens),
    };
}

static Options *read_flags(Arena *arena, const Json *list) {
    const char *flags[MOST_FLAGS];
    for (int64_t i = 0; i < length_of(list); i++) flags[i] = json_object_get_string(item(list, i));
    Options *options = options_new(arena);
    Error err;
    assert_ok(options_parse(options, COMMAND_RL, (int)length_of(list), flags, &err), &err);
    return options;
}

static void check_metrics(Arena *arena, const Json *expected, const Options *options, const Json *line) {
    static const char *const renamed[][2] = {{"entropy_loss", "entropy"},
                                             {"pg_clipfrac", "clip_fraction"},
                                             {"kl_loss", "kl"},
                                             {"train_rollout_logprob_abs_diff", "logprob_gap_mean"}};
    const char *name = json_get_string(expected, "name");
    json_object_object_foreach(json_get(expected, "metrics"), key, value) {
        /* Without a coefficient, miles does not compute the entropy. */
        if (strcmp(key, "entropy_loss") == 0 && options_number(options, "entropy-coef") == 0) continue;
        /* miles then compares the sampler with itself, and braid still with the trainer. */
        if (text_starts_with(key, "train_rollout") && options_switch(options, "use-rollout-logprobs")) continue;
        if (strcmp(key, "opsm_clipfrac") == 0)
            continue; /* miles counts tokens that are not learnt, but divides by those that are */
        const char *own_key = key;
        for (size_t i = 0; i < COUNT(renamed); i++) own_key = strcmp(key, renamed[i][0]) == 0 ? renamed[i][1] : own_key;
        double found = NAN;
        json_as_number(json_get(line, own_key), &found);
        assert_near(arena_printf(arena, "%s: %s", name, key), found, json_object_get_double(value), tolerance);
    }
    assert_near(arena_printf(arena, "%s: loss", name), json_object_get_double(json_get(line, "loss")),
                json_object_get_double(json_get(expected, "loss")), tolerance);
}

static void check_sample(Arena *arena, const Json *expected, int64_t index, const Sample *sample,
                         const float *d_logits) {
    const float *advantages = floats_of(arena, item(json_get(expected, "advantages"), index));
    for (int64_t t = 0; t < sample->response_length; t++) {
        const char *what =
            arena_printf(arena, "%s: sample %d, token %d", json_get_string(expected, "name"), (int)index, (int)t);
        assert_near(arena_printf(arena, "%s: advantage", what), sample->advantages[t], advantages[t], tolerance);
        const float *gradient = floats_of(arena, item(item(json_get(expected, "grad_logits"), index), t));
        for (int64_t j = 0; j < WORDS; j++) assert_near(what, d_logits[t * WORDS + j], gradient[j], tolerance);
    }
}

static void check_case(Arena *arena, const Json *file, const Json *expected) {
    const Json *stored = json_get(file, "samples");
    const int64_t count = length_of(stored), group = json_object_get_int(json_get(file, "n_samples_per_prompt"));
    const Options *options = read_flags(arena, json_get(expected, "flags"));
    const double temperature = options_number(options, "rollout-temperature");
    PolicyLoss loss = {0};
    AdvantageRule rule = {0};
    Error err;
    assert_ok(policy_loss_resolve(options, &loss, &err) && advantage_rule_resolve(options, &rule, &err), &err);

    Sample samples[MOST_SAMPLES];
    for (int64_t i = 0; i < count; i++) {
        samples[i] = read_sample(arena, item(stored, i));
        run_head(arena, item(stored, i), temperature, &samples[i], NULL, NULL);
    }
    for (int64_t i = 0; i < count; i += group) group_advantages(&rule, &loss, samples + i, group);
    double moments[MOMENTS] = {0};
    advantages_add_moments(samples, count, moments);
    if (rule.whitens) advantages_whiten(samples, count, moments);

    PolicyMetrics metrics = {0};
    for (int64_t i = 0; i < count; i++) {
        float *d_logprobs = ARENA_ARRAY(arena, float, samples[i].response_length);
        float *d_entropies = ARENA_ARRAY(arena, float, samples[i].response_length);
        policy_loss_add(&loss, &samples[i], policy_divisor(&loss, samples, count), d_logprobs, d_entropies, &metrics);
        const float *d_logits =
            logit_gradients(arena, item(stored, i), temperature, &samples[i], d_logprobs, d_entropies);
        check_sample(arena, expected, i, &samples[i], d_logits);
    }
    Json *line = json_owned(arena, json_object_new_object());
    policy_metrics_report(&loss, &metrics, line);
    check_metrics(arena, expected, options, line);
}

static void losses_match_miles(void **state) {
    Arena *arena = arena_new();
    Error err;
    const Json *file = json_read_object(arena, "tests/data/megatron/rl_losses.json", &err);
    assert_ok(file, &err);
    const Json *cases = json_get(file, "cases");
    assert_true(length_of(cases) > 0);
    for (int64_t i = 0; i < length_of(cases); i++) check_case(arena, file, item(cases, i));
    arena_free(arena);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(losses_match_miles)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
