#include "train/schedule.h"

#include <math.h>
#include <string.h>

static double linear_decay(double progress) {
    return 1 - progress;
}

static double cosine_decay(double progress) {
    return (1 + cos(M_PI * progress)) / 2;
}

static double exponential_decay(double progress) {
    return 2 * pow(0.5, progress) - 1;
}

static double root_decay(double progress) {
    return 1 - sqrt(progress);
}

static DecayShape shape_named(const char *name) {
    static const struct {
        const char *name;
        DecayShape shape;
    } shapes[] = {{"linear", linear_decay},
                  {"cosine", cosine_decay},
                  {"exponential", exponential_decay},
                  {"minus_sqrt", root_decay}};
    for (size_t i = 0; i < COUNT(shapes); i++) {
        if (strcmp(name, shapes[i].name) == 0) return shapes[i].shape;
    }
    return NULL;
}

/* One of several flags that state the same span, and the rows in its unit. */
typedef struct Spelling {
    const char *name;
    double unit;
    bool is_fraction;
} Spelling;

/* Leaves `*rows` alone if none has a value. A flag beats a preset, but two flags are an error. */
static bool read_span(const Options *options, const Spelling *spellings, size_t count, double *rows, Error *err) {
    const Spelling *chosen = NULL;
    for (size_t i = 0; i < count; i++) {
        const char *name = spellings[i].name;
        if (!options_has(options, name)) continue;
        if (chosen && options_source(options, name) == options_source(options, chosen->name)) {
            return user_error(err, "--%s and --%s exclude each other.", chosen->name, name);
        }
        if (!chosen || options_source(options, name) > options_source(options, chosen->name)) chosen = &spellings[i];
    }
    if (!chosen) return true;
    *rows = chosen->unit *
            (chosen->is_fraction ? options_number(options, chosen->name) : (double)options_int(options, chosen->name));
    return true;
}

static bool resolve_spans(const Options *options, double batch, Schedule *schedule, Error *err) {
    const Spelling decay[] = {{"lr-decay-iters", batch}, {"lr-decay-samples", 1}};
    schedule->decay_end = schedule->run_rows;
    if (!read_span(options, decay, COUNT(decay), &schedule->decay_end, err)) return false;

    const Spelling warmup[] = {
        {"lr-warmup-iters", batch}, {"lr-warmup-samples", 1}, {"lr-warmup-fraction", schedule->decay_end, true}};
    if (!read_span(options, warmup, COUNT(warmup), &schedule->warmup_end, err)) return false;
    schedule->decay_start = schedule->warmup_end;
    if (!options_is(options, "lr-decay-style", "WSD")) return true;

    const Spelling last_stretch[] = {{"lr-wsd-decay-iters", batch}, {"lr-wsd-decay-samples", 1}};
    double rows = 0;
    if (!read_span(options, last_stretch, COUNT(last_stretch), &rows, err)) return false;
    if (rows == 0) return user_error(err, "--lr-decay-style WSD needs --lr-wsd-decay-iters or --lr-wsd-decay-samples.");
    schedule->decay_start = schedule->decay_end - rows;
    schedule->decay = shape_named(options_text(options, "lr-wsd-decay-style"));
    return true;
}

static bool resolve_weight_decay(const Options *options, Schedule *schedule, Error *err) {
    schedule->weight_decay_shape = shape_named(options_text(options, "weight-decay-incr-style"));
    const int ends = options_has(options, "start-weight-decay") + options_has(options, "end-weight-decay");
    if (ends != (schedule->weight_decay_shape ? 2 : 0)) {
        return user_error(
            err, "--start-weight-decay, --end-weight-decay and a changing --weight-decay-incr-style go together.");
    }
    schedule->first_weight_decay = options_number(options, ends ? "start-weight-decay" : "weight-decay");
    schedule->last_weight_decay = options_number(options, ends ? "end-weight-decay" : "weight-decay");
    return true;
}

static bool resolve_decoupled(const Options *options, Schedule *schedule, Error *err) {
    const bool has_peak = options_has(options, "decoupled-lr"), has_floor = options_has(options, "decoupled-min-lr");
    if (has_floor && !has_peak) return user_error(err, "--decoupled-min-lr needs --decoupled-lr.");
    schedule->vocabulary_peak = has_peak ? options_number(options, "decoupled-lr") : schedule->peak;
    schedule->vocabulary_floor = has_floor ? options_number(options, "decoupled-min-lr") : schedule->floor;
    return schedule->vocabulary_floor <= schedule->vocabulary_peak ||
           user_error(err,
                      "--decoupled-lr is %g, below the %g that it would decay to.\nGive a lower --decoupled-min-lr.",
                      schedule->vocabulary_peak, schedule->vocabulary_floor);
}

bool schedule_resolve(const Options *options, const RunLength *length, Schedule *schedule, Error *err) {
    if (!options_has(options, "lr")) {
        return user_error(err, "training a new model needs --lr.\nGive it, or start from --preset modern.");
    }
    *schedule = (Schedule){
        .peak = options_number(options, "lr"),
        .floor = options_number(options, "min-lr"),
        .initial = options_number(options, "lr-warmup-init"),
        .decay = shape_named(options_text(options, "lr-decay-style")),
        .inverse_root = options_is(options, "lr-decay-style", "inverse-square-root"),
        .run_rows = (double)length->scheduled_rows,
    };
    if (schedule->floor > schedule->peak || schedule->initial > schedule->peak) {
        return user_error(err, "--min-lr and --lr-warmup-init must not be above --lr, which is %g.", schedule->peak);
    }
    const int64_t batch = options_has(options, "train-samples") ? step_rows(length, 0) : final_step_rows(length);
    return resolve_spans(options, (double)batch, schedule, err) && resolve_weight_decay(options, schedule, err) &&
           resolve_decoupled(options, schedule, err);
}

static double rate_at(const Schedule *s, double peak, double least, int64_t rows) {
    const double x = (double)rows;
    if (s->warmup_end > 0 && x <= s->warmup_end) return s->initial + (peak - s->initial) * x / s->warmup_end;
    if (!s->decay && !s->inverse_root) return peak;
    if (x > s->decay_end) return least;
    if (s->inverse_root) return fmax(least, peak * sqrt(fmax(s->warmup_end, 1)) / sqrt(fmax(x, 1)));
    if (x <= s->decay_start) return peak;
    return least + (peak - least) * s->decay((x - s->decay_start) / (s->decay_end - s->decay_start));
}

static double weight_decay_at(const Schedule *s, int64_t rows) {
    if (!s->weight_decay_shape || (double)rows > s->run_rows) return s->last_weight_decay;
    const double risen = 1 - s->weight_decay_shape((double)rows / s->run_rows);
    return s->first_weight_decay + (s->last_weight_decay - s->first_weight_decay) * risen;
}

StepRates schedule_rates(const Schedule *s, int64_t rows) {
    return (StepRates){.rate = rate_at(s, s->peak, s->floor, rows),
                       .vocabulary_rate = rate_at(s, s->vocabulary_peak, s->vocabulary_floor, rows),
                       .weight_decay = weight_decay_at(s, rows)};
}
