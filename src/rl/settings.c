#include <stdlib.h>

#include "base/log.h"
#include "base/random.h"
#include "model/end_tokens.h"
#include "rl/trainer.h"

enum { USUAL_GROUPS = 16, USUAL_RESPONSE = 256, LARGEST_ROLLOUT = 1 << 24 };

/* What the run does with MTP is no property of the model, so its description, which is saved, stays as it is. */
static bool resolve_mtp(Model *model, const Options *options, Error *err) {
    static const double usual_weight = 0.2;
    ModelConfig *config = arena_copy(model->arena, model->config, sizeof *config);
    model->config = config;
    if (!options_switch(options, "enable-mtp-training")) {
        config->mtp.depths = config->mtp.used_blocks = 0;
        config->used_layer_count = config->layer_count;
        return true;
    }
    config->mtp.detached = true;
    if (!options_given(options, "mtp-loss-scaling-factor")) config->mtp.loss_factor = usual_weight;
    return config->mtp.depths > 0 ||
           user_error(err, "--enable-mtp-training: this model has no MTP layers in use.\nLeave the flag out.");
}

static bool check_no_dropout(const Options *options, Error *err) {
    static const char *const names[] = {"hidden-dropout", "attention-dropout"};
    for (size_t i = 0; i < COUNT(names); i++) {
        if (!options_given(options, names[i]) || options_number(options, names[i]) == 0) continue;
        return user_error(err,
                          "--%s is %g, but with dropout the trainer would not score what was sampled.\n"
                          "Pass 0, or leave it out.",
                          names[i], options_number(options, names[i]));
    }
    return true;
}

static bool resolve_generation(Arena *arena, const Model *model, const Options *options, Generation *generation,
                               Error *err) {
    const int64_t context = options_int(options, "rollout-max-context-len");
    *generation = (Generation){
        .sampling = {options_number(options, "rollout-temperature"), max_i64(options_int(options, "rollout-top-k"), 0),
                     options_number(options, "rollout-top-p")},
        .seed = random_bits((uint64_t)options_int(options, "seed"), (uint64_t)options_int(options, "rollout-seed")),
        .max_new_tokens = options_int(options, "rollout-max-response-len"),
        .max_tokens = context == 0 && model->config->learned_positions ? model->config->max_positions : context,
        .tempered_logprobs = true,
        .returns_routes =
            options_switch(options, "use-rollout-routing-replay") && route_width(model->config->routes) > 0,
    };
    if (generation->max_new_tokens == 0) generation->max_new_tokens = context > 0 ? context : USUAL_RESPONSE;
    if (!model_check_length(model, context, err)) return error_context(err, "--rollout-max-context-len");
    return model_end_tokens(arena, model, &generation->end_tokens, err) &&
           generation_read_stops(arena, model, options, "rollout-stop", "rollout-stop-token-ids", generation, err);
}

static bool resolve_source(Arena *arena, Trainer *t, const Options *options, Error *err) {
    const Model *model = t->run->model;
    Source *source = &t->source;
    source->group_size = options_int(options, "n-samples-per-prompt");
    if (source->group_size == 1 && t->advantages.centres && !t->loss.supervised) {
        return user_error(err,
                          "with --n-samples-per-prompt 1, every advantage under %s is 0.\n"
                          "Sample 2 or more, or pass --advantage-estimator reinforce_plus_plus.",
                          options_text(options, "advantage-estimator"));
    }
    if (!resolve_generation(arena, model, options, &source->generation, err)) return false;
    const char *path = options_text(options, "prompt-data");
    source->prompts = prompts_read(arena, model, options, path, source->generation.max_tokens, err);
    if (!source->prompts) return false;
    source->prompts->shuffles = options_switch(options, "rollout-shuffle");
    source->prompts->seed = (uint64_t)options_int(options, "rollout-seed");
    return true;
}

/* Every evaluation draws the same random numbers, so that a change in its reward is the model's. */
static Source evaluation_settings(const Trainer *t, const Options *options) {
    Source source = {.generation = t->source.generation,
                     .group_size = options_int(options, "n-samples-per-eval-prompt")};
    Generation *g = &source.generation;
    g->seed = random_key(g->seed, "evaluation");
    g->returns_routes = false;
    if (options_has(options, "eval-temperature")) g->sampling.temperature = options_number(options, "eval-temperature");
    if (options_has(options, "eval-top-p")) g->sampling.top_p = options_number(options, "eval-top-p");
    if (options_has(options, "eval-top-k")) g->sampling.top_k = max_i64(options_int(options, "eval-top-k"), 0);
    if (options_has(options, "eval-max-response-len"))
        g->max_new_tokens = options_int(options, "eval-max-response-len");
    return source;
}

/* The options under which the evaluations' records are read. */
static const Options *with_evaluation_keys(Arena *arena, const Options *options) {
    static const char *const keys[] = {"input-key", "label-key", "tool-key"};
    Options *copy = options_copy(arena, options);
    for (size_t i = 0; i < COUNT(keys); i++) {
        const char *key = options_text(options, arena_printf(arena, "eval-%s", keys[i]));
        Error err;
        REQUIRE(!key || options_set(copy, keys[i], key, SOURCE_FLAG, &err));
    }
    return copy;
}

static bool resolve_evaluations(Arena *arena, Trainer *t, const Options *options, Error *err) {
    const StringList words = options_list(options, "eval-prompt-data");
    if (words.count == 0 && options_given(options, "eval-interval"))
        return user_error(err, "--eval-interval needs prompts to evaluate on.\nPass --eval-prompt-data FILE.");
    const bool named = words.count > 1;
    if (named && words.count % 2 != 0)
        return user_error(err, "--eval-prompt-data has %lld words.\nGive one file, or pairs of a name and a file.",
                          (long long)words.count);
    const Options *keyed = with_evaluation_keys(arena, options);
    for (int64_t i = 0; i < words.count; i += 2) {
        Source source = evaluation_settings(t, options);
        source.name = named ? words.items[i] : NULL;
        source.prompts =
            prompts_read(arena, t->run->model, keyed, words.items[i + named], source.generation.max_tokens, err);
        if (!source.prompts) return error_context(err, "--eval-prompt-data");
        LIST_PUSH(arena, t->evaluations, source);
    }
    return true;
}

static bool resolve_rollouts(Trainer *t, Options *options, Error *err) {
    const int64_t prompts = t->source.prompts->list.count;
    options_derive_int(options, "rollout-batch-size", min_i64(prompts, USUAL_GROUPS));
    t->groups = options_int(options, "rollout-batch-size");
    if (t->groups * t->source.group_size > LARGEST_ROLLOUT)
        return user_error(err, "--rollout-batch-size times --n-samples-per-prompt must be %d or less.",
                          LARGEST_ROLLOUT);
    t->rollouts = options_int(options, "num-rollout");
    if (t->rollouts > 0 && options_has(options, "num-epoch"))
        return user_error(err, "--num-rollout and --num-epoch both give the run's length.\nKeep one.");
    if (t->rollouts == 0) t->rollouts = max_i64(options_int(options, "num-epoch"), 1) * (prompts / t->groups);
    if (t->rollouts > 0) return true;
    return user_error(err,
                      "--rollout-batch-size is %lld, but %s has only %lld prompts.\nLower it, or pass --num-rollout.",
                      (long long)t->groups, t->source.prompts->name, (long long)prompts);
}

static bool resolve_filter(Trainer *t, const Options *options, Error *err) {
    const char *filter = options_text(options, "dynamic-sampling-filter-path");
    const int64_t round_size = options_int(options, "over-sampling-batch-size");
    if (!filter) {
        if (round_size > t->groups)
            log_warning("--over-sampling-batch-size has no effect without --dynamic-sampling-filter-path.");
        return true;
    }
    if (!text_ends_with(filter, "check_reward_nonzero_std")) {
        return user_error(err,
                          "--dynamic-sampling-filter-path is %s, but braid runs no Python function.\n"
                          "Name check_reward_nonzero_std, which is built in, or leave the flag out.",
                          filter);
    }
    t->round_size = round_size > 0 ? round_size : t->groups;
    return t->source.group_size > 1 ||
           user_error(err,
                      "--dynamic-sampling-filter-path would drop every group of one.\nRaise --n-samples-per-prompt.");
}

static bool resolve_steps(Trainer *t, const Options *options, Error *err) {
    const int64_t samples = t->groups * t->source.group_size, asked = options_int(options, "num-steps-per-rollout");
    const bool sized = options_given(options, "global-batch-size"); /* a preset's counts rows of text */
    t->step_samples = sized ? options_int(options, "global-batch-size") : samples / max_i64(asked, 1);
    if (t->step_samples == 0 || t->step_samples > samples) {
        return user_error(
            err, "--%s is %lld, but a rollout has only %lld responses.\nLower it, or raise --rollout-batch-size.",
            sized ? "global-batch-size" : "num-steps-per-rollout", (long long)(sized ? t->step_samples : asked),
            (long long)samples);
    }
    if (asked > 0 && t->step_samples != samples / asked) {
        return user_error(
            err,
            "--num-steps-per-rollout %lld makes steps of %lld responses, but --global-batch-size is %lld.\n"
            "Keep one.",
            (long long)asked, (long long)(samples / asked), (long long)t->step_samples);
    }
    t->steps = asked > 0 ? asked : samples / t->step_samples;
    const int64_t unused = samples - t->steps * t->step_samples;
    if (unused > 0)
        log_warning("the last %lld responses of each rollout fill no step, and are dropped.", (long long)unused);
    return true;
}

static bool resolve_length(Arena *arena, Trainer *t, Error *err) {
    RunLength *length = &t->run->data.length;
    if (t->rollouts > INT32_MAX / t->steps) return user_error(err, "this run would have over 2^31 steps.\nShorten it.");
    length->iterations = t->rollouts * t->steps;
    length->rows = length->scheduled_rows = length->iterations * t->step_samples;
    LIST_PUSH(arena, length->stages, (BatchStage){0, t->step_samples});
    return true;
}

static bool has_balance_loss(const Options *options) {
    const StringList weights = options_list(options, "moe-aux-loss-coeff");
    for (int64_t i = 0; i < weights.count; i++) {
        if (strtod(weights.items[i], NULL) != 0) return true;
    }
    return false;
}

static bool resolve_passes(Trainer *t, const Options *options, Error *err) {
    const bool routed = route_width(t->run->model->config->routes) > 0;
    const bool by_count =
        options_given(options, "micro-batch-size") && !options_switch(options, "use-dynamic-batch-size");
    t->records_routes = routed && options_switch(options, "use-routing-replay") && !t->source.generation.returns_routes;
    t->passes = (SamplePasses){
        .max_tokens = options_int(options, "max-tokens-per-gpu"),
        .max_samples = by_count ? options_int(options, "micro-batch-size") : 0,
        /* A balance loss depends on what shares a micro-batch, and that must not depend on the number of ranks. */
        .groups_apart = routed && has_balance_loss(options),
        .replays_routes = t->records_routes || t->source.generation.returns_routes,
    };
    return samples_read_temperature(options, &t->passes, err);
}

bool trainer_resolve(Arena *arena, Trainer *t, Options *options, Error *err) {
    Model *model = t->run->model;
    if (!check_no_dropout(options, err) || !resolve_mtp(model, options, err) ||
        !policy_loss_resolve(options, &t->loss, err) || !advantage_rule_resolve(options, &t->advantages, err)) {
        return false;
    }
    t->judge = judge_open(arena, options, model->tokenizer, err);
    return t->judge && resolve_source(arena, t, options, err) && resolve_evaluations(arena, t, options, err) &&
           resolve_rollouts(t, options, err) && resolve_filter(t, options, err) && resolve_steps(t, options, err) &&
           resolve_length(arena, t, err) && resolve_passes(t, options, err);
}
