#include "cli/progress.h"

#include <unistd.h>

#include "cli/output.h"

/* From a signal's handler. */
static void announce_stop(void) {
    static const char text[] = "\nSaving and stopping at the end of this step. Ctrl-C again ends the run at once.\n";
    if (write(STDERR_FILENO, text, sizeof text - 1) < 0) return;
}

Progress progress_start(const Run *run) {
    const Model *model = run->model;
    if (run->saver) stopping_catch_signals(model->arena, model->mesh->rank == 0 ? announce_stop : NULL);
    return (Progress){
        .run = run,
        .first = run->position.iteration + 1,
        .last = run->data.length.iterations,
        .started = seconds_now(),
        .on_terminal = isatty(STDERR_FILENO) && run->model->mesh->rank == 0,
    };
}

static double metric(const Json *metrics, const char *key) {
    return json_number(json_get(metrics, key));
}

static void draw_bar(const char *text, double share) {
    enum { CELLS = 20 };
    char bar[CELLS + 1] = {0}, line[512];
    for (int i = 0; i < CELLS; i++) bar[i] = i < share * CELLS ? '#' : '.';
    snprintf(line, sizeof line, "[%s] %s", bar, text);
    print_status(line);
}

static void log_evaluations(const Json *metrics, int64_t step) {
    if (json_get(metrics, "initial_eval_reward"))
        log_info("evaluation reward at the start: %.4f", metric(metrics, "initial_eval_reward"));
    if (json_get(metrics, "eval_reward"))
        log_info("evaluation reward at step %lld: %.4f", (long long)step, metric(metrics, "eval_reward"));
    if (json_get(metrics, "validation_loss"))
        log_info("validation loss at step %lld: %.4f", (long long)step, metric(metrics, "validation_loss"));
    if (json_get(metrics, "test_loss")) log_info("test loss: %.4f", metric(metrics, "test_loss"));
}

bool progress_show(Json *metrics, void *context) {
    static const double redraw_seconds = 0.1;
    Progress *progress = context;
    const bool rewarded = json_get(metrics, "reward") != NULL; /* for which Megatron's lines have no place */
    if (!progress->on_terminal && !rewarded) {
        dashboard_log(progress->run->dashboard);
        return true;
    }
    const int64_t step = (int64_t)metric(metrics, "iteration");
    const double now = seconds_now(), per_step = (now - progress->started) / (double)(step - progress->first + 1);
    char text[256];
    snprintf(text, sizeof text, "step %lld/%lld | %s %.4f | %s tokens/s | %s left", (long long)step,
             (long long)progress->last, rewarded ? "reward" : "loss", metric(metrics, rewarded ? "reward" : "lm_loss"),
             human_count(metric(metrics, "tokens_per_second")).text,
             human_seconds(per_step * (double)(progress->last - step)).text);

    const bool due = !progress->on_terminal && step % options_int(progress->run->options, "log-interval") == 0;
    if (due || step == progress->last) {
        log_info("%s | gradient norm %.3f | rate %.3g", text, metric(metrics, "grad_norm"),
                 metric(metrics, "learning_rate"));
    }
    log_evaluations(metrics, step);
    if (progress->on_terminal && step < progress->last && now - progress->shown >= redraw_seconds) {
        draw_bar(text, (double)step / (double)progress->last);
        progress->shown = now;
    }
    return true;
}
