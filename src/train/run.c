#include "train/run.h"

#include <math.h>

#include "base/log.h"
#include "model/export.h"
#include "train/profile.h"

static void add_number(Json *line, const char *key, double value) {
    json_object_object_add(line, key, json_new_double(value));
}

static void add_count(Json *line, const char *key, int64_t value) {
    json_object_object_add(line, key, json_object_new_int64(value));
}

static void add_speed(const Run *run, const Totals *totals, double seconds, Json *line) {
    const double flops =
        step_flops(run->stepper->training, (double)totals->real_tokens, totals->squared_lengths) / seconds;
    const double peak = run->model->params->precision == DTYPE_F32 ? 0 : run->model->device->peak_flops;
    add_number(line, "tokens_per_second", (double)totals->real_tokens / seconds);
    add_number(line, "tflops", flops / 1e12);
    if (peak > 0) add_number(line, "mfu", flops / peak);
    add_count(line, "peak_memory_bytes", (int64_t)run->peak_bytes);
}

/* The third step is the first that pays for nothing but itself. */
static bool is_profiled(const Run *run) {
    const int64_t step = min_i64(run->first_iteration + 2, run->data.length.iterations);
    return options_switch(run->options, "profile") && run->position.iteration + 1 == step;
}

static bool take_step(Run *run, Json *line, Error *err) {
    const double started = seconds_now();
    RunPosition *position = &run->position;
    const int64_t batch = step_rows(&run->data.length, position->rows);
    const int64_t rows = min_i64(batch, run->data.train_rows - position->rows);
    const StepRates rates = schedule_rates(&run->schedule, position->scheduled_rows);
    const double loss_scale = run->optimiser->state.loss_scale;
    const bool profiled = is_profiled(run);
    if (profiled) profile_start(run->stepper);
    double norm;
    if (!stepper_queue_gradient(run->stepper, position->rows, rows, loss_scale, err) ||
        !optimiser_step(run->optimiser, rates, &norm, err)) {
        return false;
    }
    Totals totals = {0};
    stepper_add_totals(run->stepper, &totals);

    /* In fp16 an overflow only skips the update, and the loss scale falls. */
    const bool scaled = run->model->params->precision == DTYPE_F16;
    if (!scaled && !(isfinite(norm) && isfinite(totals.losses[0].sum))) {
        return system_error(err,
                            "step %lld has a loss of %g and a gradient norm of %g, so the run stops.\n"
                            "A lower --lr or a longer warm-up may help.",
                            (long long)position->iteration + 1, loss_mean(totals.losses[0]), norm);
    }
    position->iteration++;
    position->rows += rows;
    position->tokens += totals.real_tokens;
    position->optimiser = run->optimiser->state;
    if (isfinite(norm)) position->scheduled_rows += batch;

    add_count(line, "iteration", position->iteration);
    add_number(line, "lm_loss", loss_mean(totals.losses[0]));
    add_mtp_losses(line, totals.losses, run->model->config->mtp.depths);
    add_number(line, "grad_norm", norm);
    const Mtp *mtp = &run->model->config->mtp;
    if (mtp->detached && mtp->depths > 0) add_number(line, "mtp_grad_norm", run->optimiser->apart_norm);
    add_number(line, "learning_rate", rates.rate);
    if (options_has(run->options, "decoupled-lr")) add_number(line, "decoupled_learning_rate", rates.vocabulary_rate);
    if (scaled) add_number(line, "loss_scale", loss_scale);
    add_count(line, "tokens_seen", position->tokens);
    if (!review_layers(run->model, run->options, &totals, isfinite(norm), line, err)) return false;
    add_speed(run, &totals, seconds_now() - started, line);
    if (profiled) profile_finish(run->stepper, &totals, seconds_now() - started);
    return true;
}

static bool is_finished(const Run *run) {
    return run->position.iteration >= run->data.length.iterations || run->position.rows >= run->data.train_rows;
}

static bool falls_on(const Run *run, int64_t interval) {
    return interval > 0 && run->position.iteration % interval == 0;
}

static bool validate_if_due(Run *run, Json *line, Error *err) {
    const RunData *data = &run->data;
    if (data->validation_rows == 0 || !(falls_on(run, data->validation_interval) || is_finished(run))) return true;
    /* A run that was lengthened or changed on resuming may have used more rows than are now in order. */
    const int64_t ordered = (data->length.iterations / data->validation_interval + 1) * data->validation_rows;
    const int64_t first =
        run->position.validation_rows + data->validation_rows <= ordered ? run->position.validation_rows : 0;
    Totals totals = {0};
    if (!stepper_validate(run->stepper, first, data->validation_rows, &totals, err)) return false;
    run->position.validation_rows = first + data->validation_rows;
    add_number(line, "validation_loss", loss_mean(totals.losses[0]));
    return true;
}

static bool export_model(const Run *run, const char *save, Error *err) {
    const char *directory = path_join(run->model->arena, save, "hf");
    if (!model_export(run->model, directory, err)) return false;
    log_info("The model is in %s.", directory);
    return true;
}

bool run_train(Run *run, StepObserver observer, void *context, Error *err) {
    const Options *options = run->options;
    const char *save = options_text(options, "save");
    run->first_iteration = run->position.iteration + 1;
    const double started = seconds_now() - (run->metrics ? run->metrics->earlier_seconds : 0);
    if (is_finished(run)) log_info("The run has no step left. To go on, raise --train-iters.");
    for (bool stop = false; !stop && !is_finished(run);) {
        Json *line = json_object_new_object();
        bool ok = take_step(run, line, err) && validate_if_due(run, line, err);
        add_number(line, "elapsed_seconds", seconds_now() - started);
        ok = ok && (!run->metrics || metrics_append(run->metrics, line, err));
        stop = (ok && observer && !observer(line, context)) || falls_on(run, options_int(options, "exit-interval"));
        json_object_put(line);
        if (!ok) return false;

        const bool due = stop || is_finished(run) || falls_on(run, options_int(options, "save-interval"));
        if (save && due &&
            !checkpoint_save(run->model, &run->identity, &run->position, save, options_int(options, "keep-last"),
                             err)) {
            return false;
        }
    }
    if (!is_finished(run)) log_info("Stopped after step %lld.", (long long)run->position.iteration);
    return !save || !is_finished(run) || export_model(run, save, err);
}
