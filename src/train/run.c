#include "train/run.h"

#include <math.h>

#include "base/log.h"
#include "model/export.h"
#include "train/non_finite.h"
#include "train/profile.h"

static void add_speed(const Run *run, const StepOutcome *outcome, Json *line) {
    const Totals *totals = &outcome->totals;
    const double seconds = seconds_now() - outcome->started;
    const double flops = step_flops(outcome->pass, (double)totals->real_tokens, totals->squared_lengths) / seconds;
    const double peak = run->model->params->precision == DTYPE_F32 ? 0 : run->model->device->peak_flops;
    json_set_number(line, "tokens_per_second", (double)totals->real_tokens / seconds);
    json_set_number(line, "tflops", flops / 1e12);
    if (peak > 0) json_set_number(line, "mfu", flops / peak / run->model->mesh->layout.ranks);
    json_set_int(line, "peak_memory_bytes", (int64_t)run->peak_bytes);
}

/* The third step is the first that pays for nothing but itself. */
static bool is_profiled(const Run *run) {
    const int64_t step = min_i64(run->first_iteration + 2, run->data.length.iterations);
    return options_switch(run->options, "profile") && run->position.iteration + 1 == step;
}

bool run_record_step(Run *run, const StepOutcome *outcome, Json *line, Error *err) {
    RunPosition *position = &run->position;
    const Totals totals = outcome->totals;
    const StepRates rates = outcome->rates;
    const double norm = outcome->norm;
    const bool scaled = run->model->params->precision == DTYPE_F16;
    const bool updated = isfinite(norm) && losses_are_finite(&totals);

    position->iteration++;
    position->rows += outcome->rows;
    position->tokens += totals.real_tokens;
    position->optimiser = run->optimiser->state;
    if (updated) position->scheduled_rows += outcome->scheduled_rows;

    json_set_int(line, "iteration", position->iteration);
    json_set_number(line, "lm_loss", loss_mean(totals.losses[0]));
    add_mtp_losses(line, totals.losses, run->model->config->mtp.depths);
    json_set_number(line, "grad_norm", norm);
    const Mtp *mtp = &run->model->config->mtp;
    if (mtp->detached && mtp->depths > 0) json_set_number(line, "mtp_grad_norm", run->optimiser->apart_norm);
    if (run->optimiser->tallies_gradient)
        json_set_int(line, "num_zeros", (int64_t)run->optimiser->gradient_tally.zeros);
    if (run->optimiser->tallies_weights)
        json_set_number(line, "params_norm", sqrt(run->optimiser->weight_tally.squares));
    json_set_number(line, "learning_rate", rates.rate);
    if (options_has(run->options, "decoupled-lr"))
        json_set_number(line, "decoupled_learning_rate", rates.vocabulary_rate);
    if (scaled) json_set_number(line, "loss_scale", outcome->loss_scale);
    json_set_int(line, "tokens_seen", position->tokens);
    if (!review_layers(run->model, run->options, &totals, updated, line, err)) return false;
    add_speed(run, outcome, line);
    run->latest = (StepFacts){position->iteration,
                              run->data.length.iterations,
                              outcome->rows,
                              position->rows,
                              .seconds = seconds_now() - outcome->started,
                              .next_rate = schedule_rates(&run->schedule, position->scheduled_rows).rate,
                              .loss_scale = position->optimiser.loss_scale};
    return non_finite_report(run, outcome, line, err);
}

typedef struct StepRows {
    Stepper *stepper;
    int64_t first, count;
    double loss_scale;
} StepRows;

static bool queue_gradient(void *context, Error *err) {
    const StepRows *rows = context;
    return stepper_queue_gradient(rows->stepper, rows->first, rows->count, rows->loss_scale, err);
}

static bool name_documents(void *context, Arena *arena, StringList *places, Error *err) {
    const StepRows *rows = context;
    return stepper_name_documents(rows->stepper, rows->first, rows->count, arena, places, err);
}

/* A loss can overflow while its gradient does not. To learn that before the update a GPU must be waited for, which a
 * run that would stop there, and drop its weights, need not do. */
static bool update_weights(Run *run, StepOutcome *step, Error *err) {
    Device *device = run->model->device;
    const bool loss_first = device->is_host || non_finite_is_skipped(run);
    if (loss_first) {
        if (!device->wait(device, err)) return false;
        stepper_add_totals(run->stepper, &step->totals);
        step->rates.vetoed = !losses_are_finite(&step->totals);
    }
    if (!optimiser_step(run->optimiser, step->rates, &step->norm, err)) return false;
    if (!loss_first) stepper_add_totals(run->stepper, &step->totals);
    return true;
}

static bool take_step(Run *run, Json *line, Error *err) {
    const RunPosition *position = &run->position;
    StepOutcome step = {pipeline_last_pass(run->stepper->training), .started = seconds_now()};
    step.scheduled_rows = step_rows(&run->data.length, position->rows);
    step.rows = min_i64(step.scheduled_rows, run->data.train_rows - position->rows);
    step.rates = schedule_rates(&run->schedule, position->scheduled_rows);
    step.loss_scale = run->optimiser->state.loss_scale;
    const bool profiled = is_profiled(run);
    if (profiled) profile_start(run->stepper);
    StepRows rows = {run->stepper, position->rows, step.rows, step.loss_scale};
    step.batch = (StepBatch){name_documents, queue_gradient, &rows};
    if (!queue_gradient(&rows, err) || !update_weights(run, &step, err) || !run_record_step(run, &step, line, err))
        return false;
    if (profiled) profile_finish(run->stepper, &step.totals, seconds_now() - step.started);
    run_update_forecast(run);
    return true;
}

static bool is_finished(const Run *run) {
    return run->position.iteration >= run->data.length.iterations || run->position.rows >= run->data.train_rows;
}

static bool falls_on(const Run *run, int64_t interval) {
    return interval > 0 && run->position.iteration % interval == 0;
}

static bool validate(Run *run, Json *line, Error *err) {
    const RunData *data = &run->data;
    /* A run that was lengthened or changed on resuming may have used more rows than are now in order. */
    const int64_t ordered = (data->length.iterations / data->validation_interval + 1) * data->validation_rows;
    const int64_t first =
        run->position.validation_rows + data->validation_rows <= ordered ? run->position.validation_rows : 0;
    Totals totals = {0};
    if (!stepper_validate(run->stepper, PART_VALIDATION, first, data->validation_rows, &totals, err)) return false;
    run->position.validation_rows = first + data->validation_rows;
    json_set_number(line, "validation_loss", loss_mean(totals.losses[0]));
    return true;
}

static bool run_test(Run *run, Json *line, Error *err) {
    if (run->data.test_rows == 0) return true;
    Totals totals = {0};
    if (!stepper_validate(run->stepper, PART_TEST, 0, run->data.test_rows, &totals, err)) return false;
    json_set_number(line, "test_loss", loss_mean(totals.losses[0]));
    return true;
}

static bool validate_if_due(Run *run, Json *line, Error *err) {
    const bool due = falls_on(run, run->data.validation_interval) || is_finished(run);
    return (run->data.validation_rows == 0 || !due || validate(run, line, err)) &&
           (!is_finished(run) || run_test(run, line, err));
}

static bool only_validate(Run *run, Error *err) {
    if (run->data.validation_rows == 0 && run->data.test_rows == 0)
        return user_error(
            err, "--skip-train leaves nothing to do.\nPass --eval-iters, and a --split with a validation part.");
    Json *line = json_owned(run->model->arena, json_object_new_object());
    const StepFacts facts = {run->position.iteration, .consumed_rows = run->position.rows};
    run->position.validation_rows = 0;
    if ((run->data.validation_rows > 0 && !validate(run, line, err)) || !run_test(run, line, err) ||
        !dashboard_add_validation(run->dashboard, line, &facts, err))
        return false;
    dashboard_log(run->dashboard);
    return dashboard_save(run->dashboard, err);
}

static Milestone milestone(const Run *run, int64_t step, int64_t rows) {
    return (Milestone){seconds_now(), step, run->data.train_rows > 0 ? rows : step};
}

void run_start_forecast(Run *run) {
    run->forecast = (Forecast){.start = milestone(run, run->position.iteration, run->position.rows),
                               .end = milestone(run, run->data.length.iterations, run->data.train_rows)};
}

void run_update_forecast(Run *run) {
    forecast_update(&run->forecast, milestone(run, run->position.iteration, run->position.rows));
}

bool run_write_metrics(Run *run, Json *line, double started, Error *err) {
    json_set_number(line, "elapsed_seconds",
                    seconds_now() - started + (run->metrics ? run->metrics->earlier_seconds : 0));
    return (!run->metrics || metrics_append(run->metrics, line, err)) &&
           dashboard_add(run->dashboard, line, &run->latest, err) && saver_poll(run->saver, err);
}

/* The reports go first, so that after a loss of power no checkpoint is ahead of them. */
bool run_save(Run *run, Error *err) {
    const bool reported = (!run->metrics || metrics_sync(run->metrics, err)) && dashboard_save(run->dashboard, err);
    return on_first_rank(run->model->mesh, reported, err) &&
           (!run->saver ||
            checkpoint_save(run->saver, run->model, run->reference, &run->identity, &run->position, err));
}

bool run_close(const Run *run, bool finished, Error *err) {
    const char *save = options_text(run->options, "save");
    return saver_finish(run->saver, err) && (!save || !finished || model_export_run(run->model, save, err));
}

bool run_should_stop(const Run *run, bool asked) {
    double votes = asked || stopping_is_due(&run->stopping, run->position.iteration);
    host_max(mesh_group(run->model->mesh, AXES_ALL), &votes, 1);
    return votes > 0;
}

bool run_train(Run *run, StepObserver observer, void *context, Error *err) {
    const Options *options = run->options;
    if (options_switch(options, "skip-train")) return only_validate(run, err);
    run->first_iteration = run->position.iteration + 1;
    const double started = seconds_now();
    if (is_finished(run)) log_info("The run has no step left. To go on, raise --train-iters.");
    run_start_forecast(run);
    for (bool stop = false; !stop && !is_finished(run);) {
        Json *line = json_object_new_object();
        const bool ok =
            take_step(run, line, err) && validate_if_due(run, line, err) && run_write_metrics(run, line, started, err);
        const bool declined = ok && observer && !observer(line, context);
        json_object_put(line);
        if (!ok) return false;
        stop = run_should_stop(run, declined);

        const bool due = stop || is_finished(run) || falls_on(run, options_int(options, "save-interval"));
        if (due && !run_save(run, err)) return false;
    }
    if (!run_close(run, is_finished(run), err)) return false;
    if (!is_finished(run)) log_info("Stopped after step %lld.", (long long)run->position.iteration);
    return true;
}
