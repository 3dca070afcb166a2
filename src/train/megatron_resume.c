#include "train/megatron_resume.h"

#include <math.h>

#include "base/log.h"

static const char without_optimiser[] =
    "Pass --finetune to take only the weights, or --no-load-optim to keep the step and the place in the data too.";

static const MegatronCheckpoint *checkpoint_of(const Run *run) {
    return run->model->source.megatron;
}

/* 0 if it is no count. */
static int64_t count_of(const Pickle *value) {
    int64_t count = 0;
    return pickle_int(value, &count) && count > 0 && count <= INT64_MAX / INT32_MAX ? count : 0;
}

static bool holds_moments(const MegatronCheckpoint *checkpoint) {
    for (int64_t i = 0; checkpoint->items && i < checkpoint->items->items.count; i++) {
        const char *key = checkpoint->items->items.items[i].tensor.name;
        if (strstr(key, "optimizer.") && strstr(key, ".state.") && strstr(key, ".exp_avg")) return true;
    }
    return false;
}

static bool check_optimiser(const Run *run, Error *err) {
    const MegatronCheckpoint *checkpoint = checkpoint_of(run);
    if (run->model->lora) {
        return user_error(err, "--load: %s is from a run without --lora-rank.\n%s", checkpoint->path,
                          without_optimiser);
    }
    if (!holds_moments(checkpoint)) {
        const char *why = "holds no optimiser state";
        if (megatron_value(checkpoint, "optimizer", NULL)) {
            why = checkpoint->format == MEGATRON_LEGACY
                      ? "is a legacy checkpoint, whose optimiser state is not held by parameter"
                      : "holds its optimiser state in flat buckets, not by parameter as with "
                        "--dist-ckpt-optim-fully-reshardable";
        }
        return user_error(err, "--load: %s %s, so the run cannot go on as it was.\n%s", checkpoint->path, why,
                          without_optimiser);
    }
    const char *optimiser = pickle_text(pickle_get(checkpoint->args, "optimizer"));
    if (!optimiser || words_include(run->model->params->muon ? "muon dist_muon" : "adam", optimiser)) return true;
    return user_error(err, "--load: %s holds the state of --optimizer %s, from which %s cannot go on.\n%s",
                      checkpoint->path, optimiser, options_text(run->options, "optimizer"), without_optimiser);
}

static bool schedule_differs(const Run *run, const char *what, const char *then, const char *now, Error *err) {
    return user_error(err,
                      "--load: %s has another schedule: %s was %s there, and is %s here.\n"
                      "To go on with it all the same, pass --override-opt-param-scheduler.",
                      checkpoint_of(run)->path, what, then, now);
}

/* What Megatron compares. */
static bool check_schedule(const Run *run, Error *err) {
    const Schedule *s = &run->schedule;
    const struct {
        const char *key, *what;
        double now;
    } numbers[] = {
        {"max_lr", "--lr", s->peak},
        {"min_lr", "--min-lr", s->floor},
        {"lr_warmup_steps", "the warm-up in rows", s->warmup_end},
        {"lr_decay_steps", "the decay's end in rows", s->decay_end},
        {"start_wd", "the first weight decay", s->first_weight_decay},
        {"end_wd", "the last weight decay", s->last_weight_decay},
    };
    const MegatronCheckpoint *checkpoint = checkpoint_of(run);
    for (size_t i = 0; i < COUNT(numbers); i++) {
        double then = numbers[i].now;
        pickle_number(megatron_value(checkpoint, "opt_param_scheduler", numbers[i].key), &then);
        if (fabs(then - numbers[i].now) <= 1e-12 * fabs(then)) continue;
        return schedule_differs(run, numbers[i].what, arena_printf(checkpoint->arena, "%.12g", then),
                                arena_printf(checkpoint->arena, "%.12g", numbers[i].now), err);
    }
    const char *style = pickle_text(megatron_value(checkpoint, "opt_param_scheduler", "lr_decay_style"));
    return !style || options_is(run->options, "lr-decay-style", style) ||
           schedule_differs(run, "--lr-decay-style", style, options_text(run->options, "lr-decay-style"), err);
}

/* The checkpoint holds only a count of rows, so Megatron too goes on in whatever order the flags now give. */
static void warn_of_other_order(const Run *run) {
    static const char *const names[][2] = {{"seed", "seed"}, {"seq_length", "seq-length"}};
    for (size_t i = 0; i < COUNT(names); i++) {
        const int64_t now = options_int(run->options, names[i][1]);
        int64_t then = now;
        pickle_int(pickle_get(checkpoint_of(run)->args, names[i][0]), &then);
        if (then == now) continue;
        log_warning("--%s was %lld in Megatron's run and is now %lld, so the rows come in another order.", names[i][1],
                    (long long)then, (long long)now);
    }
}

bool megatron_resume_position(Run *run, Error *err) {
    const MegatronCheckpoint *checkpoint = checkpoint_of(run);
    RunPosition *position = &run->position;
    position->iteration = count_of(megatron_value(checkpoint, "iteration", NULL));
    position->rows = count_of(pickle_get(checkpoint->args, "consumed_train_samples"));
    if (position->rows == 0) position->rows = position->iteration * step_rows(&run->data.length, 0);
    position->validation_rows = count_of(pickle_get(checkpoint->args, "consumed_valid_samples"));
    position->tokens = min_i64(position->rows, INT64_MAX / INT32_MAX / 2) * run->data.seq_length;
    if (!run->starts.fresh_optimiser) {
        const bool overridden = options_switch(run->options, "override-opt-param-scheduler");
        const bool compared = !overridden && !options_switch(run->options, "use-checkpoint-opt-param-scheduler");
        if (!check_optimiser(run, err) || (compared && !check_schedule(run, err))) return false;
        const Pickle *scheduled = megatron_value(checkpoint, "opt_param_scheduler", "num_steps");
        position->scheduled_rows = scheduled && !overridden ? count_of(scheduled) : position->rows;
    }
    warn_of_other_order(run);
    log_info("Resuming from Megatron's %s, after step %lld and %lld rows.", checkpoint->path,
             (long long)position->iteration, (long long)position->rows);
    return true;
}

/* One of two kinds of tensor serves each parameter. */
static bool load_moment(Run *run, const WeightMap *map, ParamArray array, const char *kind, const char *other_kind,
                        Error *err) {
    const MegatronCheckpoint *checkpoint = checkpoint_of(run);
    TensorSet set = {0};
    const char *where = arena_printf(checkpoint->arena, "the optimiser's %s in %s", kind, checkpoint->path);
    return megatron_optimiser_tensors(checkpoint, kind, &set, err) &&
           (!other_kind || megatron_optimiser_tensors(checkpoint, other_kind, &set, err)) &&
           map_load(run->model->params, map, array, &set, where, err);
}

/* Only a weight that was rounded has one. */
static bool load_masters(Run *run, const WeightMap *map, Error *err) {
    const MegatronCheckpoint *checkpoint = checkpoint_of(run);
    TensorSet set = {0};
    if (!megatron_optimiser_tensors(checkpoint, "fp32_param", &set, err) ||
        !megatron_optimiser_tensors(checkpoint, "param", &set, err)) {
        return false;
    }
    WeightMap present = {0};
    for (int64_t i = 0; i < map->count; i++) {
        const StoredTensor *found = tensor_set_find(&set, map->items[i].stored.name);
        if (found && strcmp(found->type, stored_type(DTYPE_F32)) == 0)
            LIST_PUSH(checkpoint->arena, present, map->items[i]);
    }
    return map_load(run->model->params, &present, ARRAY_MASTER, &set, checkpoint->path, err);
}

static int64_t counter(const Run *run, const char *key, int64_t fallback) {
    double value;
    return megatron_optimiser_number(checkpoint_of(run), key, &value) && fabs(value) < 0x1p53 ? (int64_t)value
                                                                                              : fallback;
}

bool megatron_resume_optimiser(Run *run, Error *err) {
    const int64_t hysteresis = run->optimiser->hysteresis;
    OptimiserState state = {.updates =
                                max_i64(0, counter(run, "common_step", counter(run, "step", run->position.iteration))),
                            .good_steps = max_i64(0, counter(run, "growth_tracker", 0)),
                            .overflows = max_i64(0, hysteresis - counter(run, "hysteresis_tracker", hysteresis))};
    const bool scaled =
        megatron_optimiser_number(checkpoint_of(run), "scale", &state.loss_scale) && state.loss_scale > 0;
    optimiser_restore(run->optimiser, &state, scaled);
    const WeightMap map = model_source_map(run->model->arena, run->model);
    return load_masters(run, &map, err) &&
           load_moment(run, &map, ARRAY_FIRST_MOMENT, "exp_avg", "momentum_buffer", err) &&
           load_moment(run, &map, ARRAY_SECOND_MOMENT, "exp_avg_sq", NULL, err);
}
