/* The loop of `train`: steps on rows of data, and validations. */
#include "base/log.h"
#include "train/non_finite.h"
#include "train/profile.h"
#include "train/run.h"

/* The third step is the first that pays for nothing but itself. */
static bool is_profiled(const Run *run) {
    const int64_t step = min_i64(run->first_iteration + 2, run->data.length.iterations);
    return options_switch(run->options, "profile") && run->position.iteration + 1 == step;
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
    const int64_t used = run->position.validation_rows;
    const int64_t first = used + data->validation_rows <= data->ordered_validation_rows ? used : 0;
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
