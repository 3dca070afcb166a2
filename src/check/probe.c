#include "check/probe.h"

#include <stdlib.h>

#include "base/interrupt.h"
#include "check/weights.h"

enum { SHORT_LENGTH = 37 };

const CheckLimits *limits_of(const Model *model) {
    static const CheckLimits limits[] = {
        [DTYPE_F32] = {1e-4, 1e-2, 2e-4, 1e-3, 0.02},
        [DTYPE_F16] = {5e-3, 0.5, 1e-2, 4e-2, 0.03},
        [DTYPE_BF16] = {4e-2, 2, 4e-2, 0.2, 0.05},
    };
    return &limits[model->params->activations];
}

Record random_document(Arena *arena, const Model *model, int64_t length, uint64_t key) {
    const Record record = {length, ARENA_ARRAY(arena, int32_t, length)};
    key = random_bits(model->seed, key);
    for (int64_t i = 0; i < length; i++)
        record.ids[i] = (int32_t)(random_bits(key, (uint64_t)i) % (uint64_t)model->config->vocabulary);
    return record;
}

Row *random_row(Arena *arena, const Model *model, int64_t length, uint64_t key) {
    const int64_t lengths[DOCUMENTS] = {min_i64(SHORT_LENGTH, length), 1, length};
    Row *row = row_new(arena, (int32_t)(lengths[0] + lengths[1] + lengths[2]));
    for (int d = 0; d < DOCUMENTS; d++) {
        const Record record = random_document(arena, model, lengths[d], key * DOCUMENTS + (uint64_t)d);
        row_add(row, &record);
    }
    return row;
}

double row_capacity(int64_t length) {
    return (double)pass_capacity(SHORT_LENGTH + 1 + length);
}

double row_flops(const Subject *subject, int64_t length) {
    const double tokens = row_capacity(length);
    return subject->flops.per_token * tokens + subject->flops.per_pair * tokens * tokens;
}

const char *row_text(Arena *arena, const Row *row) {
    const int32_t *starts = row->starts;
    return arena_printf(arena, "documents of %d, %d and %d", starts[1], starts[2] - starts[1], starts[3] - starts[2]);
}

Probe probe_new(Arena *arena, Model *model, bool training, int64_t tokens, Error *err) {
    const int64_t capacity = pass_capacity(tokens);
    const BatchShape shape = {.tokens = capacity, .longest = capacity, .max_positions = capacity, .training = training};
    const PassSpec spec = {training ? PASS_CROSS_ENTROPY : PASS_SCORE, shape, training ? MTP_TRAINED : MTP_SCORED};
    return (Probe){arena, model, model_pass(model, &spec), err};
}

static Scores scores_new(const Probe *probe, const Row *row) {
    const int64_t depths = probe->pass->prediction_count;
    return (Scores){ARENA_ARRAY(probe->arena, float, depths * row->length), depths, row->length};
}

/* `row` is the tokens from `first` on of the row that `scores` are for. */
static bool run_at(const Probe *probe, const Row *row, int64_t first, Scores scores) {
    Model *model = probe->model;
    Program *program = probe->pass->program;
    Feed feed = {(const Row *[]){row}, 1, .auxiliary_scale = probe->auxiliary_scale, .first_token = first};
    for (int depth = 0; depth < MAX_PREDICTIONS; depth++) feed.loss_scales[depth] = probe->loss_scale;
    if (interrupted(probe->err) || !pass_feed(model, probe->pass, &feed, probe->err)) return false;

    Arena *arena = arena_new();
    if (probe->choices) choices_follow(arena, model, probe->choices, (Replayed){first, row->length});
    program_run(program, FORWARD);
    pass_download_logprobs(probe->pass, scores.logprobs + first, row->length, scores.tokens);
    if (probe->pass->spec.shape.training) {
        program_run(program, BACKWARD);
        buffers_collect_statistics(model->buffers); /* a balance loss would remember this run */
    }
    arena_free(arena);
    return model->device->wait(model->device, probe->err);
}

Scores probe_run(const Probe *probe, const Row *row) {
    const Scores scores = scores_new(probe, row);
    return run_at(probe, row, 0, scores) ? scores : (Scores){0};
}

Scores probe_run_nudged(const Probe *probe, const Row *row, uint64_t trial) {
    Arena *arena = arena_new();
    const Scores scores =
        weights_nudge(arena, probe->model, row, trial, probe->err) ? probe_run(probe, row) : (Scores){0};
    arena_free(arena);
    return scores;
}

Scores probe_run_apart(const Probe *probe, const Row *row) {
    const Scores scores = scores_new(probe, row);
    for (int32_t d = 0; d < row->segments; d++) {
        const int32_t first = row->starts[d], length = row->starts[d + 1] - first;
        Row *alone = row_new(probe->arena, length);
        row_add(alone, &(Record){length, row->input_ids + first});
        if (!run_at(probe, alone, first, scores)) return (Scores){0};
    }
    return scores;
}

void gaps_add(Arena *arena, Gaps *gaps, const float *a, const float *b, int64_t count) {
    for (int64_t i = 0; i < count; i++) LIST_PUSH(arena, *gaps, isfinite(a[i] - b[i]) ? fabsf(a[i] - b[i]) : INFINITY);
}

void gaps_add_scores(Arena *arena, Gaps *gaps, Scores a, Scores b) {
    REQUIRE(a.tokens == b.tokens);
    gaps_add(arena, gaps, a.logprobs, b.logprobs, min_i64(a.depths, b.depths) * a.tokens);
}

bool probe_noise(const Probe *probe, const Row *row, Scores plain, Gaps *noise) {
    for (uint64_t trial = 0; trial < NUDGES; trial++) {
        const Scores nudged = probe_run_nudged(probe, row, trial);
        if (!nudged.logprobs) return false;
        gaps_add_scores(probe->arena, noise, plain, nudged);
    }
    return true;
}

static int compare_floats(const void *a, const void *b) {
    const float x = *(const float *)a, y = *(const float *)b;
    return (x > y) - (x < y);
}

double gaps_quantile(Gaps gaps, double share) {
    REQUIRE(gaps.count > 0);
    qsort(gaps.items, (size_t)gaps.count, sizeof *gaps.items, compare_floats);
    return gaps.items[(int64_t)(share * (double)(gaps.count - 1))];
}

void report_gaps(Report *report, const char *claim, const Model *model, Gaps gaps, Gaps noise, double spared) {
    static const double median_share = 0.2; /* of the worst token's bounds */
    const CheckLimits *limits = limits_of(model);
    const double worst = fmin(limits->logprob + NOISE_FACTOR * gaps_quantile(noise, 1), limits->most_logprob);
    const double median = fmin(median_share * limits->logprob + NOISE_FACTOR * gaps_quantile(noise, 0.5),
                               median_share * limits->most_logprob);
    const char *measure = spared > 0 ? "log-probability, worst but outliers" : "log-probability, worst token";
    report_add(report, (Finding){claim, measure, gaps_quantile(gaps, 1 - spared), worst});
    report_add(report, (Finding){claim, "log-probability, median token", gaps_quantile(gaps, 0.5), median});
}
