#include "train/dashboard.h"

#include <math.h>
#include <string.h>
#include <time.h>

#include "base/log.h"
#include "base/random.h"
#include "formats/tensorboard.h"
#include "model/pattern.h"
#include "train/golden_values.h"

static const char *const router_losses[] = {"load_balancing_loss", "seq_load_balancing_loss",
                                            "global_load_balancing_loss", "z_loss"};

/* Of the latest step, not of an interval. */
static const struct {
    const char *key, *scalar, *label;
    int decimals;
} measures[] = {{"grad_norm", "grad-norm", "grad norm", 3},
                {"num_zeros", "num-zeros", "num zeros", 0},
                {"params_norm", "params-norm", "params norm", 3}};

enum { MAX_LOSSES = MAX_PREDICTIONS + COUNT(router_losses), LINE_BYTES = 4096 };

typedef struct NamedLoss {
    char name[32];
    double value;
} NamedLoss;

/* The steps since the last iteration line. */
typedef struct Interval {
    int steps, skipped, not_finite;
    double seconds, tera_flops;
    double loss_sums[MAX_LOSSES];
} Interval;

struct Dashboard {
    const Options *options;
    int64_t first_iteration;
    int ranks;
    EventFile *events;    /* optional */
    GoldenValues *golden; /* optional */
    Interval interval;
    /* Of the latest step; empty if it has none. */
    char iteration_line[LINE_BYTES], validation_line[LINE_BYTES], test_line[LINE_BYTES];
};

static const char twin_ending[] = " vs samples";

static const char *absolute_directory(Arena *arena, const char *path) {
    return path_join(arena, path_real(arena, path), "");
}

/* Runs may share a directory of events, so a file says whose it is. Those inside --save are its run's, wherever it
 * moves. */
static EventFile *open_events(Arena *arena, const char *directory, const char *save, int64_t iteration, Error *err) {
    if (!save) return events_open(arena, directory, "unsaved", err);
    if (!directory_create(directory, err)) return NULL;
    const char *run = absolute_directory(arena, save), *owner = "own";
    if (!text_starts_with(absolute_directory(arena, directory), run))
        owner = arena_printf(arena, "%016llx", (unsigned long long)random_key(0, run));
    return events_rewind(directory, owner, iteration, twin_ending, err) ? events_open(arena, directory, owner, err)
                                                                        : NULL;
}

Dashboard *dashboard_open(Arena *arena, const Options *options, int64_t iteration, int ranks, bool writes, Error *err) {
    Dashboard *d = ARENA_NEW(arena, Dashboard);
    *d = (Dashboard){options, iteration + 1, ranks};
    const char *events = options_text(options, "tensorboard-dir"),
               *golden = options_text(options, "golden-values-file");
    if (options_has(options, "wandb-project") || options_has(options, "wandb-exp-name") ||
        options_has(options, "wandb-entity") || options_has(options, "wandb-save-dir") ||
        options_switch(options, "use-wandb")) {
        log_warning("braid does not talk to Weights & Biases. %s upload the TensorBoard events: wandb sync %s",
                    events ? "Instead," : "Pass --tensorboard-dir DIR, and", events ? events : "DIR");
    }
    if (events && writes) {
        d->events = open_events(arena, events, options_text(options, "save"), iteration, err);
        if (!d->events) return NULL;
    }
    if (golden && writes) {
        d->golden = golden_open(arena, golden, iteration, err);
        if (!d->golden) return NULL;
    }
    return d;
}

static bool has_metric(const Json *metrics, const char *key) {
    return json_object_object_get_ex(metrics, key, NULL);
}

static int list_losses(const Json *metrics, NamedLoss *losses) {
    int count = 0;
    if (has_metric(metrics, "lm_loss"))
        losses[count++] = (NamedLoss){"lm loss", json_number(json_get(metrics, "lm_loss"))};
    const Json *depths = json_get(metrics, "mtp_loss");
    for (size_t i = 0; i < json_length(depths); i++) {
        snprintf(losses[count].name, sizeof losses->name, "mtp_%d loss", (int)i + 1);
        losses[count++].value = json_number(json_object_array_get_idx(depths, i));
    }
    for (size_t i = 0; i < COUNT(router_losses); i++) {
        if (!has_metric(metrics, router_losses[i])) continue;
        snprintf(losses[count].name, sizeof losses->name, "%s", router_losses[i]);
        losses[count++].value = json_number(json_get(metrics, router_losses[i]));
    }
    return count;
}

static void add_scalar(Dashboard *d, const StepFacts *facts, const char *name, double value) {
    if (d->events) events_add(d->events, name, facts->iteration, value);
    if (d->golden && facts->iteration > 0) golden_add(d->golden, name, facts->iteration, value);
}

/* By step, and by rows under a second name. */
static void add_twins(Dashboard *d, const StepFacts *facts, const char *name, double value) {
    char twin[64];
    snprintf(twin, sizeof twin, "%s%s", name, twin_ending);
    add_scalar(d, facts, name, value);
    if (d->events) events_add(d->events, twin, facts->consumed_rows, value);
}

static void add_by_layer(Dashboard *d, const Json *metrics, const StepFacts *facts, const char *loss) {
    char name[96];
    snprintf(name, sizeof name, "%.32s_per_layer", loss);
    const Json *layers = json_get(metrics, name);
    for (size_t i = 0; i < json_length(layers); i++) {
        snprintf(name, sizeof name, "moe/%.32s_layer_%zu", loss, i);
        add_scalar(d, facts, name, json_number(json_object_array_get_idx(layers, i)));
    }
}

static void add_step_scalars(Dashboard *d, const Json *metrics, const StepFacts *facts, const NamedLoss *losses,
                             int loss_count) {
    const Options *options = d->options;
    add_twins(d, facts, "learning-rate", facts->next_rate);
    add_twins(d, facts, "batch-size", (double)facts->rows);
    for (int i = 0; i < loss_count; i++) {
        (strcmp(losses[i].name, "lm loss") == 0 ? add_twins : add_scalar)(d, facts, losses[i].name, losses[i].value);
        add_by_layer(d, metrics, facts, losses[i].name);
    }
    if (!options_switch(options, "no-log-loss-scale-to-tensorboard"))
        add_twins(d, facts, "loss-scale", facts->loss_scale);
    if (options_switch(options, "log-world-size-to-tensorboard")) add_twins(d, facts, "world-size", d->ranks);
    for (size_t i = 0; i < COUNT(measures); i++) {
        const Json *value = json_get(metrics, measures[i].key);
        if (value) add_twins(d, facts, measures[i].scalar, json_number(value));
    }
    if (options_switch(options, "log-memory-to-tensorboard")) {
        add_scalar(d, facts, "mem-allocated-bytes", json_number(json_get(metrics, "peak_memory_bytes")));
        add_scalar(d, facts, "mem-max-allocated-bytes", json_number(json_get(metrics, "peak_memory_bytes")));
    }
    if (json_get(metrics, "max_attention_logit"))
        add_scalar(d, facts, "max_attention_logit", json_number(json_get(metrics, "max_attention_logit")));
}

/* Of each device, in TFLOP/s. */
static double throughput(const Dashboard *d) {
    return d->interval.tera_flops / d->interval.seconds / d->ranks;
}

static void write_time(FILE *line) {
    struct timespec now;
    struct tm local;
    char text[32];
    clock_gettime(CLOCK_REALTIME, &now);
    strftime(text, sizeof text, "%Y-%m-%d %H:%M:%S", localtime_r(&now.tv_sec, &local));
    fprintf(line, " [%s.%06ld]", text, now.tv_nsec / 1000);
}

static void write_iteration_line(Dashboard *d, const Json *metrics, const StepFacts *facts, const NamedLoss *losses,
                                 int loss_count) {
    const Interval *interval = &d->interval;
    FILE *line = fmemopen(d->iteration_line, sizeof d->iteration_line - 1, "w");
    REQUIRE(line);
    write_time(line);
    fprintf(line, " iteration %8lld/%8lld | consumed samples: %12lld | elapsed time per iteration (ms): %.1f |",
            (long long)facts->iteration, (long long)facts->last_iteration, (long long)facts->consumed_rows,
            1000 * interval->seconds / interval->steps);
    if (options_switch(d->options, "log-throughput"))
        fprintf(line, " throughput per GPU (TFLOP/s/GPU): %.1f |", throughput(d));
    fprintf(line, " learning rate: %.6E | global batch size: %5lld |", facts->next_rate, (long long)facts->rows);
    for (int i = 0; i < loss_count && interval->steps > interval->skipped; i++) {
        fprintf(line, " %s: %.6E |", losses[i].name, interval->loss_sums[i] / (interval->steps - interval->skipped));
    }
    fprintf(line, " loss scale: %.1f |", facts->loss_scale);
    for (size_t i = 0; i < COUNT(measures); i++) {
        const Json *value = json_get(metrics, measures[i].key);
        if (value) fprintf(line, " %s: %.*f |", measures[i].label, measures[i].decimals, json_number(value));
    }
    fprintf(line, " number of skipped iterations: %3d | number of nan iterations: %3d |", interval->skipped,
            interval->not_finite);
    fclose(line);
}

static void extend_interval(Interval *interval, const Json *metrics, const StepFacts *facts, const NamedLoss *losses,
                            int loss_count) {
    const bool skipped = !json_get(metrics, "grad_norm");
    interval->steps++;
    interval->skipped += skipped;
    interval->not_finite += skipped && loss_count > 0 && !isfinite(losses[0].value);
    interval->seconds += facts->seconds;
    interval->tera_flops += json_number(json_get(metrics, "tflops")) * facts->seconds;
    for (int i = 0; i < loss_count && !skipped; i++) interval->loss_sums[i] += losses[i].value;
}

bool dashboard_add(Dashboard *d, const Json *metrics, const StepFacts *facts, Error *err) {
    NamedLoss losses[MAX_LOSSES];
    const int count = list_losses(metrics, losses);
    if (facts->iteration % options_int(d->options, "tensorboard-log-interval") == 0)
        add_step_scalars(d, metrics, facts, losses, count);

    /* The first step has a line, but no times in TensorBoard, and still counts toward the next line. */
    const bool first = facts->iteration == d->first_iteration;
    const bool due = facts->iteration % options_int(d->options, "log-interval") == 0;
    extend_interval(&d->interval, metrics, facts, losses, count);
    d->iteration_line[0] = '\0';
    if (first || due || facts->iteration == facts->last_iteration)
        write_iteration_line(d, metrics, facts, losses, count);
    if (due && options_switch(d->options, "log-timers-to-tensorboard")) {
        if (!first) add_scalar(d, facts, "iteration-time", d->interval.seconds / d->interval.steps);
        if (options_switch(d->options, "log-throughput")) add_scalar(d, facts, "throughput", throughput(d));
    }
    if (due) d->interval = (Interval){0};
    return dashboard_add_validation(d, metrics, facts, err);
}

static double perplexity_of(double loss) {
    return exp(fmin(20, loss));
}

static void write_evaluation(char *line, const StepFacts *facts, const char *part, double loss) {
    snprintf(line, LINE_BYTES, " validation loss at iteration %lld%s | lm loss value: %.6E | lm loss PPL: %.6E | ",
             (long long)facts->iteration, part, loss, perplexity_of(loss));
}

bool dashboard_add_validation(Dashboard *d, const Json *metrics, const StepFacts *facts, Error *err) {
    d->validation_line[0] = d->test_line[0] = '\0';
    if (has_metric(metrics, "test_loss"))
        write_evaluation(d->test_line, facts, " on test set", json_number(json_get(metrics, "test_loss")));
    if (has_metric(metrics, "validation_loss")) {
        const double loss = json_number(json_get(metrics, "validation_loss"));
        add_twins(d, facts, "lm loss validation", loss);
        if (options_switch(d->options, "log-validation-ppl-to-tensorboard"))
            add_twins(d, facts, "lm loss validation ppl", perplexity_of(loss));
        write_evaluation(d->validation_line, facts, "", loss);
    }
    return !d->events || events_flush(d->events, err);
}

void dashboard_log(const Dashboard *d) {
    if (d->iteration_line[0]) log_info("%s", d->iteration_line);
    if (d->validation_line[0]) log_info("%s", d->validation_line);
    if (d->test_line[0]) log_info("%s", d->test_line);
}

bool dashboard_save(const Dashboard *d, Error *err) {
    return (!d->events || events_sync(d->events, err)) && (!d->golden || golden_write(d->golden, err));
}
