#include "train/saved_schedule.h"

#include <math.h>

/* What Megatron's scheduler takes from a checkpoint. */
static const char *const schedule_options[] = {"lr",
                                               "min-lr",
                                               "lr-decay-style",
                                               "lr-decay-iters",
                                               "lr-decay-samples",
                                               "lr-warmup-iters",
                                               "lr-warmup-samples",
                                               "lr-warmup-fraction",
                                               "weight-decay",
                                               "weight-decay-incr-style",
                                               "start-weight-decay",
                                               "end-weight-decay"};

void adopt_schedule_options(Run *run, const Json *saved) {
    for (size_t i = 0; i < COUNT(schedule_options); i++) {
        Json *value = json_get(saved, schedule_options[i]);
        json_object_object_del(run->identity.run_options, schedule_options[i]);
        if (value) json_object_object_add(run->identity.run_options, schedule_options[i], json_object_get(value));
    }
}

/* `same_length` says that the checkpoint's run was to be as long as this one. */
static bool resolve_adopted(Arena *arena, Run *run, bool same_length, Error *err) {
    Options *options = options_new(arena);
    bool ok = true;
    json_object_object_foreach(run->identity.run_options, name, value) {
        ok = ok && options_set_json(options, name, value, SOURCE_RUN_FILE, err);
    }
    if (options_has(run->options, "train-samples"))
        options_derive_int(options, "train-samples", options_int(run->options, "train-samples"));
    ok = ok && schedule_resolve(options, &run->data.length, &run->schedule, err);
    if (ok && run->schedule.weight_decay_shape && !same_length) {
        ok = user_error(err, "the checkpoint's weight decay changes over a run of another length.\n"
                             "Keep the length, or pass --override-opt-param-scheduler instead.");
    }
    return ok || error_context(err, "--use-checkpoint-opt-param-scheduler");
}

bool adopt_own_schedule(Arena *arena, Run *run, const Checkpoint *checkpoint, Error *err) {
    Json *adopted = run->identity.run_options;
    const bool same_length = checkpoint->identity.iterations == run->identity.iterations;
    if (!same_length && !json_get(adopted, "lr-decay-iters") && !json_get(adopted, "lr-decay-samples")) {
        int64_t rows = 0; /* the decay ended with that run */
        for (int64_t step = 0; step < checkpoint->identity.iterations; step++)
            rows += step_rows(&run->data.length, rows);
        json_set_int(adopted, "lr-decay-samples", rows);
    }
    return resolve_adopted(arena, run, same_length, err);
}

static const Pickle *scheduler_value(const Run *run, const char *key) {
    return megatron_value(run->model->source.megatron, "opt_param_scheduler", key);
}

bool adopt_megatron_schedule(Arena *arena, Run *run, Error *err) {
    enum { PEAK, FLOOR, WARMUP, DECAY, FIRST_DECAY, LAST_DECAY, RUN_ROWS, NUMBERS };
    static const char *const keys[NUMBERS] = {"max_lr",   "min_lr", "lr_warmup_steps", "lr_decay_steps",
                                              "start_wd", "end_wd", "wd_incr_steps"};
    const char *style = pickle_text(scheduler_value(run, "lr_decay_style"));
    const char *weight_style = pickle_text(scheduler_value(run, "wd_incr_style"));
    double n[NUMBERS];
    bool whole = style && weight_style;
    for (int i = 0; i < NUMBERS; i++)
        whole = whole && pickle_number(scheduler_value(run, keys[i]), &n[i]) && n[i] >= 0 && n[i] < 0x1p53;
    if (!whole) {
        return user_error(err, "--use-checkpoint-opt-param-scheduler: %s holds no whole schedule.\nLeave the flag out.",
                          run->model->source.megatron->path);
    }

    Json *saved = json_owned(arena, json_object_new_object());
    json_set_number(saved, "lr", n[PEAK]);
    json_set_number(saved, "min-lr", n[FLOOR]);
    json_set_text(saved, "lr-decay-style", style);
    json_set_int(saved, "lr-decay-samples", (int64_t)n[DECAY]);
    if (n[WARMUP] == floor(n[WARMUP])) {
        json_set_int(saved, "lr-warmup-samples", (int64_t)n[WARMUP]);
    } else {
        json_set_number(saved, "lr-warmup-fraction", n[WARMUP] / n[DECAY]);
    }
    if (strcmp(weight_style, "constant") == 0) {
        json_set_number(saved, "weight-decay", n[LAST_DECAY]);
    } else {
        json_set_text(saved, "weight-decay-incr-style", weight_style);
        json_set_number(saved, "start-weight-decay", n[FIRST_DECAY]);
        json_set_number(saved, "end-weight-decay", n[LAST_DECAY]);
    }
    adopt_schedule_options(run, saved);
    return resolve_adopted(arena, run, n[RUN_ROWS] == (double)run->data.length.scheduled_rows, err);
}
