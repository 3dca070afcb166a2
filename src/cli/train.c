#include <math.h>
#include <unistd.h>

#include "cli/commands.h"
#include "cli/output.h"
#include "train/run.h"

typedef struct Progress {
    const Dashboard *dashboard;
    int64_t first, last;   /* steps */
    double started, shown; /* seconds */
    bool on_terminal;
} Progress;

static double metric(const Json *metrics, const char *key) {
    double value = NAN;
    json_as_number(json_get(metrics, key), &value);
    return value;
}

static void draw_bar(const char *text, double share) {
    enum { CELLS = 20 };
    char bar[CELLS + 1] = {0}, line[512];
    for (int i = 0; i < CELLS; i++) bar[i] = i < share * CELLS ? '#' : '.';
    snprintf(line, sizeof line, "[%s] %s", bar, text);
    print_status(line);
}

static bool show_step(Json *metrics, void *context) {
    static const double redraw_seconds = 0.1;
    Progress *progress = context;
    if (!progress->on_terminal) {
        dashboard_log(progress->dashboard);
        return true;
    }
    const int64_t step = (int64_t)metric(metrics, "iteration");
    const double now = seconds_now(), per_step = (now - progress->started) / (double)(step - progress->first + 1);
    char text[256];
    snprintf(text, sizeof text, "step %lld/%lld | loss %.4f | %s tokens/s | %s left", (long long)step,
             (long long)progress->last, metric(metrics, "lm_loss"),
             human_count(metric(metrics, "tokens_per_second")).text,
             human_seconds(per_step * (double)(progress->last - step)).text);

    if (step == progress->last) {
        log_info("%s | gradient norm %.3f | rate %.3g", text, metric(metrics, "grad_norm"),
                 metric(metrics, "learning_rate"));
    }
    if (json_get(metrics, "validation_loss")) {
        log_info("validation loss at step %lld: %.4f", (long long)step, metric(metrics, "validation_loss"));
    }
    if (step < progress->last && now - progress->shown >= redraw_seconds) {
        draw_bar(text, (double)step / (double)progress->last);
        progress->shown = now;
    }
    return true;
}

bool command_train(Arena *arena, Options *options, Error *err) {
    Run *run = run_open(arena, options, err);
    if (!run) return false;
    Progress progress = {
        .dashboard = run->dashboard,
        .first = run->position.iteration + 1,
        .last = run->data.length.iterations,
        .started = seconds_now(),
        .on_terminal = isatty(STDERR_FILENO),
    };
    return run_train(run, show_step, &progress, err);
}
