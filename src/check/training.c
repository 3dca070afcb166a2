/* Real runs on packed documents: one straight through, and one that stops, saves and is resumed. */
#include <xxhash.h>

#include "base/interrupt.h"
#include "check/probe.h"
#include "check/weights.h"
#include "train/run.h"

enum { STAGE_SECONDS = 10, STEPS = 3, STOP = 2, STEP_ROWS = 2 };

static Cost cost_of(const Subjects *subjects, const Subject *subject, int64_t length) {
    const double parameters = subject->parameters;
    const double pass = 3 * row_flops(subject, length);
    const double muon = options_is(subject->options, "optimizer", "adam") ? 0 : 30 * subject->hidden * parameters;
    const double seconds = 2 * STEPS * (STEP_ROWS * pass + muon) / subjects->flops_per_second;
    return (Cost){seconds + parameters * 1.5e-7, 24 * parameters, 4 * parameters};
}

static const struct {
    ParamArray array;
    const char *title;
} kept_arrays[] = {{ARRAY_MASTER, "the weights"},
                   {ARRAY_FIRST_MOMENT, "the first moment"},
                   {ARRAY_SECOND_MOMENT, "the second moment"}};

typedef struct Digest {
    const char *name;
    uint64_t hash;
    bool of_weights;
} Digest;

/* All that a run has after a step. */
typedef LIST(Digest) State;

typedef struct Watcher {
    Arena *arena;
    const Run *run;
    State states[STEPS + 1]; /* by step, from STOP on */
    int64_t steps;
    bool failed;
    Error *err;
} Watcher;

static bool digest_param(Watcher *w, const Param *param, State *state) {
    bool ok = true;
    for (size_t i = 0; i < COUNT(kept_arrays) && ok; i++) {
        const ParamArray array = kept_arrays[i].array;
        if (array != ARRAY_MASTER && !param_has_array(param, array, NEED_OPTIMISER)) continue;
        Arena *arena = arena_new();
        const float *values = weights_read(arena, w->run->model, param, array, w->err);
        ok = values != NULL;
        const Digest digest = {arena_printf(w->arena, "%s of %s", kept_arrays[i].title, param->name),
                               ok ? XXH3_64bits(values, (size_t)param->count * sizeof *values) : 0,
                               array == ARRAY_MASTER};
        LIST_PUSH(w->arena, *state, digest);
        arena_free(arena);
    }
    return ok;
}

static bool watch_step(Json *metrics, void *context) {
    Watcher *w = context;
    const RunPosition *position = &w->run->position;
    const ParamStore *params = w->run->model->params;
    w->steps++;
    w->failed = interrupted(w->err);
    if (position->iteration < STOP) return !w->failed;
    State *state = &w->states[position->iteration];
    LIST_PUSH(w->arena, *state, (Digest){"the run's counters", XXH3_64bits(position, sizeof *position)});
    for (int64_t i = 0; i < params->list.count && !w->failed; i++)
        w->failed = !digest_param(w, params->list.items[i], state);
    return !w->failed;
}

static bool write_documents(Arena *arena, const Model *model, const char *path, int64_t length, Error *err) {
    Output *output = output_open(arena, path, err);
    if (!output) return false;
    for (int r = 0; r < STEPS * STEP_ROWS; r++) {
        const Row *row = random_row(arena, model, length - r, (uint64_t)r);
        for (int32_t d = 0; d < row->segments; d++) {
            for (int32_t t = row->starts[d]; t < row->starts[d + 1]; t++)
                fprintf(output->stream, "%s%d", t == row->starts[d] ? "{\"input_ids\": [" : ", ", row->input_ids[t]);
            fputs("]}\n", output->stream);
        }
    }
    return output_commit(output, err);
}

static Options *run_options(Arena *arena, const Subjects *subjects, const Subject *subject, const char *folder,
                            int64_t seq_length) {
    static const char *const flags[][2] = {{"sft", "true"}, {"lr", "1e-4"}, {"lr-decay-style", "cosine"}};
    Options *options = subject_options(arena, subject, subjects->device_kind, subjects->precision);
    for (size_t i = 0; i < COUNT(flags); i++) set_flag(options, flags[i][0], flags[i][1]);
    set_flag(options, "data-path", path_join(arena, folder, "documents.jsonl"));
    set_flag(options, "data-cache-path", path_join(arena, folder, "cache"));
    set_count(options, "seq-length", seq_length);
    set_count(options, "global-batch-size", STEP_ROWS);
    set_count(options, "train-iters", STEPS);
    set_count(options, "lr-decay-iters", 2L * STEPS);
    if (subjects->precision == DTYPE_F16) { /* a run's usual scale skips the first steps */
        set_flag(options, options_has(options, "loss-scale") ? "loss-scale" : "initial-loss-scale", "128");
        if (options_number(options, "min-loss-scale") > 1) set_flag(options, "min-loss-scale", "1");
    }
    return options;
}

static bool train(Options *options, Watcher *w) {
    Arena *arena = arena_new();
    Run *run = run_open(arena, options, w->err);
    w->run = run;
    const bool ok = run && run_train(run, watch_step, w, w->err) && !w->failed;
    arena_free(arena);
    return ok;
}

static Finding compare_states(const char *claim, State a, State b) {
    Finding finding = {claim, "tensors that differ"};
    REQUIRE(a.count == b.count);
    for (int64_t i = a.count - 1; i >= 0; i--) {
        if (a.items[i].hash == b.items[i].hash) continue;
        finding.error++;
        finding.where = a.items[i].name;
    }
    return finding;
}

static bool weights_moved(State before, State after) {
    for (int64_t i = 0; i < before.count; i++) {
        if (before.items[i].of_weights && before.items[i].hash != after.items[i].hash) return true;
    }
    return false;
}

bool check_training(Arena *arena, Subjects *subjects, Report *report, Error *err) {
    const Choice choice = subjects_choose(subjects, cost_of, STAGE_SECONDS);
    const ModelConfig *config = subjects->model->config;
    const int64_t seq_length =
        min_i64((int64_t)row_capacity(choice.length), config->learned_positions ? config->max_positions : INT64_MAX);
    const bool loaded = !choice.subject.description && subjects->model->source.weights.count > 0;
    report->model = choice.subject.title;
    report->weights = loaded ? "the model's own" : "fresh";
    report->tokens =
        arena_printf(report->arena, "%d steps of %d packed rows of %lld", STEPS, STEP_ROWS, (long long)seq_length);
    const char *folder = check_folder(arena, err);
    if (!folder) return false;
    Options *straight = run_options(arena, subjects, &choice.subject, folder, seq_length);
    Options *stopping = options_copy(arena, straight), *resuming = options_copy(arena, straight);
    set_flag(stopping, "save", path_join(arena, folder, "run"));
    set_count(stopping, "exit-interval", STOP);
    set_flag(resuming, "load", path_join(arena, folder, "run"));

    const Model *model = model_open(arena, straight, options_text(straight, "model"), HUB_WITH_WEIGHTS, err);
    Watcher first = {arena, .err = err}, second = first;
    if (!model || !write_documents(arena, model, options_list(straight, "data-path").items[0], choice.length, err) ||
        !train(straight, &first) || !train(stopping, &second) || !train(resuming, &second)) {
        return false;
    }
    if (first.steps != STEPS || second.steps != STEPS) {
        return system_error(err, "the two runs took %lld and %lld steps, not %d each.", (long long)first.steps,
                            (long long)second.steps, STEPS);
    }
    report_add(report, compare_states("a repeat gives the same bits", first.states[STOP], second.states[STOP]));
    Finding resumed = compare_states("a resume gives the same bits", first.states[STEPS], second.states[STEPS]);
    if (!weights_moved(first.states[STOP], first.states[STEPS]))
        resumed = (Finding){resumed.claim, resumed.measure, INFINITY, 0, "the last step changed no weight"};
    report_add(report, resumed);
    return true;
}
