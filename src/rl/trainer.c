#include "rl/trainer.h"

#include "base/log.h"
#include "comm/exchange.h"
#include "rl/examples.h"
#include "rl/reference.h"
#include "train/non_finite.h"

typedef struct Loop {
    Trainer *trainer;
    StepObserver observer;
    void *context;
    double started;
    bool stopped;
    bool unrewarded; /* the reward failed, which has done the model no harm */
    int64_t saved_iteration;
    Json *first_evaluation; /* of the model that the run starts from; it joins the first line */

    /* The rollout in hand. */
    Arena *arena;
    Rollout rollout;
    Json *rollout_metrics, *command_numbers;
} Loop;

/* A key that the line has already is kept, and the newcomer's gains "reward_". */
static void add_all(Arena *arena, Json *line, const char *prefix, Json *numbers) {
    json_object_object_foreach(numbers, key, value) {
        const char *name = arena_printf(arena, "%s%s", prefix, key);
        if (json_object_object_get_ex(line, name, NULL)) name = arena_printf(arena, "%sreward_%s", prefix, key);
        json_object_object_add(line, name, json_object_get(value));
    }
}

static int64_t rollouts_done(const Trainer *t) {
    return t->run->position.iteration / t->steps;
}

static bool is_finished(const Trainer *t) {
    return rollouts_done(t) >= t->rollouts;
}

static bool falls_on(const Trainer *t, const char *interval_option) {
    const int64_t interval = options_int(t->run->options, interval_option);
    return interval > 0 && rollouts_done(t) % interval == 0;
}

static void describe_responses(const Rollout *rollout, Json *metrics) {
    const double responses = (double)rollout->responses;
    json_set_number(metrics, "reward", rollout->reward_sum / responses);
    json_set_number(metrics, "response_length", (double)rollout->response_tokens / responses);
    json_set_number(metrics, "truncated", (double)rollout->truncated / responses);
}

/* Adds eval_NAME_reward and the like for each set, and eval_reward, the mean over the sets. */
static bool evaluate(Loop *loop, Json *line, Error *err) {
    const Trainer *t = loop->trainer;
    double mean = 0;
    bool ok = true;
    for (const Source *source = t->evaluations.items; ok && source < t->evaluations.items + t->evaluations.count;
         source++) {
        Arena *arena = arena_new();
        Rollout rollout = {0};
        ok = rollout_extend(arena, t->run->model, t->judge, source, 0, source->prompts->list.count, &rollout, err);
        loop->unrewarded = rollout.unrewarded;
        if (ok) {
            const char *prefix = source->name ? arena_printf(arena, "eval_%s_", source->name) : "eval_";
            Json *metrics = json_owned(arena, json_object_new_object()),
                 *numbers = json_owned(arena, json_object_new_object());
            describe_responses(&rollout, metrics);
            judge_report(t->judge, numbers);
            add_all(arena, metrics, "", numbers);
            add_all(arena, line, prefix, metrics);
            mean += rollout.reward_sum / (double)rollout.responses / (double)t->evaluations.count;
        }
        arena_free(arena);
    }
    if (ok && t->evaluations.count > 0) json_set_number(line, "eval_reward", mean);
    return ok;
}

static bool sample_rollout(Loop *loop, Error *err) {
    const Trainer *t = loop->trainer;
    Model *model = t->run->model;
    Rollout *rollout = &loop->rollout;
    const int64_t first = t->run->position.rows;
    const double started = seconds_now();
    const bool ok = t->round_size > 0
                        ? rollout_fill_with_varied(loop->arena, model, t->judge, &t->source, first, t->groups,
                                                   t->round_size, rollout, err)
                        : rollout_extend(loop->arena, model, t->judge, &t->source, first, t->groups, rollout, err);
    loop->unrewarded = rollout->unrewarded;
    if (!ok) return false;
    Json *metrics = loop->rollout_metrics;
    json_set_int(metrics, "rollout", rollouts_done(t) + 1);
    describe_responses(rollout, metrics);
    if (t->round_size > 0) json_set_int(metrics, "groups_sampled", rollout->prompts_used);
    json_set_number(metrics, "sampled_tokens_per_second", (double)rollout->response_tokens / (seconds_now() - started));
    judge_report(t->judge, loop->command_numbers);
    return true;
}

/* Scores this rank's samples into new arrays, which become their old or their reference's log-probabilities. */
static bool score_rollout(Loop *loop, bool by_reference, Error *err) {
    const Trainer *t = loop->trainer;
    Model *model = by_reference ? t->reference : t->run->model;
    SamplePasses passes = t->passes;
    passes.groups_apart = false;
    passes.without_adapters = by_reference && model == t->run->model;
    passes.records_routes = !by_reference && t->records_routes;
    passes.replays_routes = !by_reference && t->source.generation.returns_routes;

    Sample *samples = loop->rollout.samples.items, *end = samples + loop->rollout.samples.count;
    LIST(Sample) scored = {0};
    for (Sample *s = samples; s < end; s++) {
        if (!sample_is_own(s)) continue;
        if (passes.records_routes)
            s->routes = ARENA_ARRAY(loop->arena, int32_t, sample_length(s) * route_width(model->config->routes));
        Sample copy = *s;
        copy.logprobs = ARENA_ARRAY(loop->arena, float, s->response_length);
        *(by_reference ? &s->reference_logprobs : &s->old_logprobs) = copy.logprobs;
        LIST_PUSH(loop->arena, scored, copy);
    }
    return samples_score(model, &passes, scored.items, scored.count, err);
}

static bool find_advantages(Loop *loop, Error *err) {
    const Trainer *t = loop->trainer;
    /* Otherwise the training pass is itself the one before the update. */
    const bool needs_old = t->steps > 1 || t->records_routes || t->advantages.kl_weight != 0;
    if ((needs_old && !score_rollout(loop, false, err)) || (t->reference && !score_rollout(loop, true, err)))
        return false;
    int64_t count;
    Sample *own = own_samples(loop->arena, loop->rollout.samples.items, loop->rollout.samples.count, &count);
    for (int64_t i = 0; i < count; i += t->source.group_size)
        group_advantages(&t->advantages, &t->loss, own + i, t->source.group_size);
    if (!t->advantages.whitens) return true;
    double moments[MOMENTS] = {0};
    advantages_add_moments(own, count, moments);
    host_sum(mesh_group(t->run->model->mesh, AXIS_DATA), moments, MOMENTS);
    advantages_whiten(own, count, moments);
    return true;
}

typedef struct StepLoss {
    const PolicyLoss *loss;
    double divisor;
    PolicyMetrics metrics;
} StepLoss;

static void add_loss(const Sample *sample, float *d_logprobs, float *d_entropies, void *context) {
    StepLoss *step = context;
    policy_loss_add(step->loss, sample, step->divisor, d_logprobs, d_entropies, &step->metrics);
}

static void share_results(const Model *model, const Totals *own, Totals *all, PolicyMetrics *metrics) {
    Group *ranks = mesh_group(model->mesh, AXIS_DATA);
    const int predictions = model->config->mtp.depths + 1;
    double sums[MAX_PREDICTIONS];
    for (int depth = 0; depth < predictions; depth++) sums[depth] = own->losses[depth].sum;
    host_sum(ranks, sums, predictions);
    for (int depth = 0; depth < predictions; depth++) all->losses[depth].sum = sums[depth];
    host_sum(ranks, metrics->means, POLICY_METRICS);
    host_max(ranks, &metrics->largest_gap, 1);
}

typedef struct StepSamples {
    Loop *loop;
    const Sample *samples; /* of all ranks */
    StepOutcome *outcome;
    StepLoss loss;
    Totals own_totals;
} StepSamples;

static bool queue_gradient(void *context, Error *err) {
    StepSamples *step = context;
    const Trainer *t = step->loop->trainer;
    const SampleObjective objective = {add_loss, &step->loss, step->outcome->loss_scale, &step->outcome->totals,
                                       .ends_step = true};
    int64_t count;
    Sample *own = own_samples(step->loop->arena, step->samples, t->step_samples, &count);
    if (!samples_backward(t->run->model, &t->passes, &objective, own, count, &step->own_totals, err)) return false;
    buffers_collect_statistics(t->run->model->buffers);
    return true;
}

static bool name_prompts(void *context, Arena *arena, StringList *places, Error *err) {
    const StepSamples *step = context;
    const Trainer *t = step->loop->trainer;
    for (const Sample *s = step->samples; s < step->samples + t->step_samples; s++) {
        if (s == step->samples || s->group != s[-1].group)
            LIST_PUSH(arena, *places, prompts_at(t->source.prompts, s->group)->place);
    }
    return true;
}

static bool take_step(Loop *loop, int64_t index, Json *line, Error *err) {
    const Trainer *t = loop->trainer;
    Run *run = t->run;
    Model *model = run->model;
    StepOutcome outcome = {
        .pass = samples_training_pass(model, &t->passes, 1), /* only its FLOPs count */
        .rates = schedule_rates(&run->schedule, run->position.scheduled_rows),
        .loss_scale = run->optimiser->state.loss_scale,
        .rows = index + 1 == t->steps ? loop->rollout.prompts_used : 0,
        .scheduled_rows = t->step_samples,
        .started = seconds_now(),
    };
    const Sample *samples = loop->rollout.samples.items + index * t->step_samples;
    samples_add_counts(model, samples, t->step_samples, &outcome.totals);
    StepSamples step = {loop, samples, &outcome, {&t->loss, policy_divisor(&t->loss, samples, t->step_samples)}};
    outcome.batch = (StepBatch){name_prompts, queue_gradient, &step};
    if (!queue_gradient(&step, err)) return false;
    PolicyMetrics metrics = step.loss.metrics;
    share_results(model, &step.own_totals, &outcome.totals, &metrics);
    outcome.rates.vetoed = !losses_are_finite(&outcome.totals);
    if (!optimiser_step(run->optimiser, outcome.rates, &outcome.norm, err) ||
        !run_record_step(run, &outcome, line, err))
        return false;

    add_all(loop->arena, line, "", loop->rollout_metrics);
    policy_metrics_report(&t->loss, &metrics, line);
    return true;
}

/* If only the reward of its evaluation fails, the rollout is still completed, so that it can be saved. */
static bool train_on_rollout(Loop *loop, Error *err) {
    const Trainer *t = loop->trainer;
    if (!find_advantages(loop, err)) return false;
    for (int64_t step = 0; step < t->steps; step++) {
        Json *line = json_owned(loop->arena, json_object_new_object());
        if (!take_step(loop, step, line, err)) return false;
        if (t->run->position.iteration == 1) add_all(loop->arena, line, "initial_", loop->first_evaluation);
        if (step + 1 == t->steps) run_update_forecast(t->run);
        const bool evaluates = step + 1 == t->steps && (is_finished(t) || falls_on(t, "eval-interval"));
        if (evaluates && !evaluate(loop, line, err) && !loop->unrewarded) return false;
        json_set_number(line, "elapsed_seconds", 0); /* so that no number of the command's takes its key */
        add_all(loop->arena, line, "", loop->command_numbers);
        if (!run_write_metrics(t->run, line, loop->started, err)) return false;
        if (loop->observer && !loop->observer(line, loop->context)) loop->stopped = true;
    }
    return !t->reference || !falls_on(t, "ref-update-interval") || reference_update(t->run, t->reference, err);
}

static bool save(Loop *loop, Error *err) {
    Run *run = loop->trainer->run;
    if (loop->saved_iteration == run->position.iteration) return true;
    loop->saved_iteration = run->position.iteration;
    MetricsFile *examples = loop->trainer->examples;
    return on_first_rank(run->model->mesh, !examples || metrics_sync(examples, err), err) && run_save(run, err);
}

static bool take_rollout(Loop *loop, Error *err) {
    const Trainer *t = loop->trainer;
    loop->rollout = (Rollout){0};
    loop->rollout_metrics = json_owned(loop->arena, json_object_new_object());
    loop->command_numbers = json_owned(loop->arena, json_object_new_object());
    const bool sampled = sample_rollout(loop, err);
    if (sampled && (!train_on_rollout(loop, err) || !examples_append(loop->arena, t, &loop->rollout, err)))
        return false;
    if (loop->unrewarded) {
        Error unsaved;
        if (!save(loop, &unsaved) || !saver_finish(t->run->saver, &unsaved)) log_warning("%s", unsaved.message);
    }
    if (!sampled || loop->unrewarded) return false;
    loop->stopped = run_should_stop(t->run, loop->stopped);
    return !(loop->stopped || is_finished(t) || falls_on(t, "save-interval")) || save(loop, err);
}

bool trainer_run(Trainer *t, StepObserver observer, void *context, Error *err) {
    Run *run = t->run;
    Loop loop = {t, observer, context, seconds_now(), .saved_iteration = run->position.iteration};
    loop.first_evaluation = json_owned(run->model->arena, json_object_new_object());
    run->stopping.interval *= t->steps;
    if (is_finished(t)) log_info("The run has no rollout left. To go on, raise --num-rollout.");
    const bool evaluates = run->position.iteration == 0 && !options_switch(run->options, "skip-eval-before-train");
    if (evaluates && !evaluate(&loop, loop.first_evaluation, err)) return false;
    run_start_forecast(run);
    while (!loop.stopped && !is_finished(t)) {
        loop.arena = arena_new();
        const bool ok = take_rollout(&loop, err);
        arena_free(loop.arena);
        if (!ok) return false;
    }
    if (!run_close(run, is_finished(t), err)) return false;
    if (!is_finished(t)) log_info("Stopped after rollout %lld.", (long long)rollouts_done(t));
    return true;
}
