#include "train/length.h"

#include <stdlib.h>
#include <string.h>

/* "250B" and the like. Returns -1 if there is no such count at `*text`. */
static double read_count(const char **text) {
    static const char suffixes[] = "KMBT";
    char *end;
    double count = strtod(*text, &end);
    if (end == *text) return -1;
    const char *suffix = *end ? strchr(suffixes, *end) : NULL;
    for (const char *s = suffixes; suffix && s <= suffix; s++) count *= 1000;
    *text = suffix ? end + 1 : end;
    return count < 1e18 ? count : -1;
}

static bool read_stages(Arena *arena, const Options *options, RunLength *length, Error *err) {
    const char *text = options_text(options, "step-batch-size-schedule");
    if (options_given(options, "global-batch-size") || !options_has(options, "train-samples")) {
        return user_error(err,
                          "--step-batch-size-schedule goes with --train-samples, and without --global-batch-size.");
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
    return (ok && length->stages.count > 0) ||
           user_error(err, "--step-batch-size-schedule '%s' must be pairs TOKENS:ROWS, with TOKENS rising from 0.",
                      text);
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

int64_t largest_step_rows(const RunLength *length) {
    int64_t largest = 0;
    for (int64_t i = 0; i < length->stages.count; i++) largest = max_i64(largest, length->stages.items[i].rows);
    return largest;
}

/* Whole steps until `samples` rows have been reached. */
static void step_through(RunLength *length, int64_t samples) {
    for (int64_t i = 0; i < length->stages.count; i++) {
        const bool last = i + 1 == length->stages.count;
        const int64_t end = last ? samples : min_i64(samples, length->stages.items[i + 1].first_row);
        const int64_t steps = ceil_div(max_i64(end - length->rows, 0), length->stages.items[i].rows);
        length->iterations += steps;
        length->rows += steps * length->stages.items[i].rows;
    }
}

bool run_length_resolve(const Options *options, int64_t epoch_rows, RunLength *length, Error *err) {
    const int64_t batch = step_rows(length, 0), samples = options_int(options, "train-samples");
    if (samples > 0 && options_given(options, "train-iters")) {
        return user_error(err, "--train-iters and --train-samples exclude each other.");
    }
    if (samples > 0) {
        if (samples < batch)
            return user_error(err, "--train-samples is less than one step's %lld rows.", (long long)batch);
        step_through(length, length->stages.count == 1 ? samples / batch * batch : samples);
        length->scheduled_rows = samples;
    } else if (options_has(options, "train-iters")) {
        length->iterations = options_int(options, "train-iters");
        length->rows = length->scheduled_rows = length->iterations * batch;
    } else {
        if (epoch_rows == 0) return user_error(err, "this data has no natural end.\nPass --train-iters.");
        length->iterations = ceil_div(epoch_rows, batch);
        length->rows = epoch_rows;
        length->scheduled_rows = length->iterations * batch;
    }
    return true;
}
