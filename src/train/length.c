#include "train/length.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/log.h"

/* "250B" and the like. Returns -1 if there is no such count at `*text`. */
static double read_count(const char **text) {
    static const char suffixes[] = "KMBT";
    char *end;
    double count = strtod(*text, &end);
    if (end == *text) return -1;
    const char *suffix = *end ? strchr(suffixes, *end) : NULL;
    for (const char *s = suffixes; suffix && s <= suffix; s++) count *= 1000;
    *text = suffix ? end + 1 : end;
    return count >= 0 && count < 1e18 ? count : -1;
}

static bool read_stages(Arena *arena, const Options *options, RunLength *length, Error *err) {
    const char *text = options_text(options, "step-batch-size-schedule");
    if (!options_has(options, "train-samples") && !options_given(options, "train-iters")) {
        return user_error(err, "--step-batch-size-schedule goes with --train-samples or --train-iters.");
    }
    bool ok = true;
    for (const char *next = text; ok && *next; next += strspn(next, " ,")) {
        const double tokens = read_count(&next);
        ok = tokens >= 0 && *next++ == ':';
        const double rows = ok ? read_count(&next) : -1;
        ok = rows >= 1 && rows <= INT32_MAX;
        if (!ok) break;
        const BatchStage stage = {(int64_t)tokens / options_int(options, "seq-length"), (int64_t)rows};
        const int64_t count = length->stages.count;
        ok = count == 0 ? stage.first_row == 0 : stage.first_row > length->stages.items[count - 1].first_row;
        LIST_PUSH(arena, length->stages, stage);
    }
    if (!ok || length->stages.count == 0) {
        return user_error(err, "--step-batch-size-schedule '%s' must be pairs TOKENS:ROWS, with TOKENS rising from 0.",
                          text);
    }
    return !options_given(options, "global-batch-size") ||
           options_int(options, "global-batch-size") == final_step_rows(length) ||
           user_error(err,
                      "--step-batch-size-schedule ends at %lld rows, which is not --global-batch-size.\n"
                      "Drop --global-batch-size.",
                      (long long)final_step_rows(length));
}

/* After x rows the batch is start + step * trunc(x / rows_per_step), in double as in Megatron. */
static void add_ramp(Arena *arena, int64_t start, int64_t step, int64_t ramp_rows, RunLength *length) {
    const int64_t steps = (length->stages.items[0].rows - start) / step;
    const double rows_per_step = (double)ramp_rows / (double)steps;
    length->stages.items[0].rows = start;
    for (int64_t k = 1, first = 0; k <= steps; k++) {
        first = max_i64(first, (int64_t)((double)k * rows_per_step) - 1);
        while (first <= ramp_rows && (double)first / rows_per_step < (double)k) first++;
        if (length->stages.items[length->stages.count - 1].first_row == first) length->stages.count--;
        LIST_PUSH(arena, length->stages, (BatchStage){first, start + k * step});
    }
}

static bool read_ramp(Arena *arena, const Options *options, RunLength *length, Error *err) {
    const StringList words = options_list(options, "rampup-batch-size");
    if (words.count == 0) return true;
    if (!options_has(options, "train-samples") || options_has(options, "step-batch-size-schedule")) {
        log_warning("--rampup-batch-size has no effect without --train-samples, or beside --step-batch-size-schedule.");
        return true;
    }
    int64_t values[3] = {0};
    bool ok = words.count == COUNT(values);
    for (size_t i = 0; ok && i < COUNT(values); i++) {
        const char *rest = words.items[i];
        values[i] = (int64_t)read_count(&rest);
        ok = !*rest && values[i] >= 1;
    }
    const int64_t final = length->stages.items[0].rows;
    if (!ok || values[0] > final || (final - values[0]) % values[1] != 0) {
        return user_error(err,
                          "--rampup-batch-size takes START STEP ROWS, all above 0, and whole STEPs must lead from "
                          "START to the %lld rows of --global-batch-size.",
                          (long long) final);
    }
    if (values[0] < final) add_ramp(arena, values[0], values[1], values[2], length);
    return true;
}

bool run_batches_resolve(Arena *arena, Options *options, RunLength *length, Error *err) {
    const int64_t micro = options_int(options, "micro-batch-size");
    *length = (RunLength){.micro_rows = micro};
    if (options_has(options, "step-batch-size-schedule")) {
        if (!read_stages(arena, options, length, err)) return false;
    } else {
        options_derive_int(options, "global-batch-size", micro);
        const int64_t rows = options_int(options, "global-batch-size");
        const bool given = options_given(options, "global-batch-size"); /* a preset's yields to the micro-batch */
        LIST_PUSH(arena, length->stages, (BatchStage){0, given ? rows : round_up(rows, micro)});
    }
    if (!read_ramp(arena, options, length, err)) return false;
    for (int64_t i = 0; i < length->stages.count; i++) {
        if (length->stages.items[i].rows % micro == 0) continue;
        return user_error(err, "--micro-batch-size %lld does not divide the %lld rows of a step (--global-batch-size).",
                          (long long)micro, (long long)length->stages.items[i].rows);
    }
    if (micro * options_int(options, "seq-length") > INT32_MAX) {
        return user_error(err, "--micro-batch-size times --seq-length must be below 2^31.");
    }
    return true;
}

int64_t step_rows(const RunLength *length, int64_t consumed) {
    int64_t stage = length->stages.count - 1;
    while (length->stages.items[stage].first_row > consumed) stage--;
    return length->stages.items[stage].rows;
}

int64_t final_step_rows(const RunLength *length) {
    return step_rows(length, INT64_MAX);
}

int64_t largest_step_rows(const RunLength *length) {
    int64_t largest = 0;
    for (int64_t i = 0; i < length->stages.count; i++) largest = max_i64(largest, length->stages.items[i].rows);
    return largest;
}

/* Whole steps, until `samples` rows or `iterations` steps have been reached. */
static void step_through(RunLength *length, int64_t samples, int64_t iterations) {
    for (int64_t i = 0; i < length->stages.count; i++) {
        const bool last = i + 1 == length->stages.count;
        const int64_t end = last ? samples : min_i64(samples, length->stages.items[i + 1].first_row);
        const int64_t rows = length->stages.items[i].rows;
        const int64_t steps = min_i64(ceil_div(max_i64(end - length->rows, 0), rows), iterations - length->iterations);
        length->iterations += steps;
        length->rows += steps * rows;
    }
}

bool run_length_resolve(const Options *options, int64_t epoch_rows, RunLength *length, Error *err) {
    const int64_t batch = step_rows(length, 0), samples = options_int(options, "train-samples");
    const bool by_epochs = options_has(options, "epochs");
    if ((samples > 0) + options_given(options, "train-iters") + by_epochs > 1) {
        return user_error(err, "--epochs, --train-iters and --train-samples exclude each other.");
    }
    if (samples > 0) {
        if (samples < batch)
            return user_error(err, "--train-samples is less than one step's %lld rows.", (long long)batch);
        step_through(length, length->stages.count == 1 ? samples / batch * batch : samples, INT64_MAX);
        length->asked_rows = length->scheduled_rows = samples;
    } else if (options_has(options, "train-iters") && !by_epochs) {
        const int64_t iterations = options_int(options, "train-iters");
        step_through(length, iterations * largest_step_rows(length), iterations);
        length->asked_rows = length->scheduled_rows = iterations * final_step_rows(length);
    } else {
        if (epoch_rows == 0) return user_error(err, "this data has no natural end.\nPass --train-iters.");
        const double epochs = by_epochs ? options_number(options, "epochs") : 1;
        length->asked_rows = length->rows = max_i64(llround(fmin(epochs * (double)epoch_rows, 1e15)), 1);
        length->iterations = ceil_div(length->rows, batch);
        length->scheduled_rows = length->iterations * batch;
    }
    return true;
}

bool run_batches_deal(Options *options, int data_ranks, Error *err) {
    if (data_ranks == 1) return true;
    const int64_t micro = options_int(options, "micro-batch-size"), round = micro * data_ranks;
    if (round <= INT32_MAX && !options_has(options, "step-batch-size-schedule"))
        options_derive_int(options, "global-batch-size", round);
    const int64_t rows = options_int(options, "global-batch-size");
    return rows % round == 0 || !options_given(options, "global-batch-size") ||
           user_error(
               err,
               "--global-batch-size is %lld, but %d data ranks take --micro-batch-size %lld rows each at a time.\n"
               "Make it a multiple of %lld, such as %lld.",
               (long long)rows, data_ranks, (long long)micro, (long long)round, (long long)round_up(rows, round));
}
