#include "train/run.h"

#include <math.h>

#include "model/export.h"
#include "train/non_finite.h"
#include "train/review.h"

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

static void add_training_metrics(const Run *run, const StepOutcome *outcome, Json *line) {
    const Optimiser *optimiser = run->optimiser;
    const Mtp *mtp = &run->model->config->mtp;
    json_set_int(line, "iteration", run->position.iteration);
    json_set_number(line, "lm_loss", loss_mean(outcome->totals.losses[0]));
    add_mtp_losses(line, outcome->totals.losses, mtp->depths);
    json_set_number(line, "grad_norm", outcome->norm);
    if (mtp->detached && mtp->depths > 0) json_set_number(line, "mtp_grad_norm", optimiser->apart_norm);
    if (optimiser->tallies_gradient) json_set_int(line, "num_zeros", (int64_t)optimiser->gradient_tally.zeros);
    if (optimiser->tallies_weights) json_set_number(line, "params_norm", sqrt(optimiser->weight_tally.squares));
    json_set_number(line, "learning_rate", outcome->rates.rate);
    if (options_has(run->options, "decoupled-lr"))
        json_set_number(line, "decoupled_learning_rate", outcome->rates.vocabulary_rate);
    if (run->identity.scales_loss) json_set_number(line, "loss_scale", outcome->loss_scale);
    json_set_int(line, "tokens_seen", run->position.tokens);
}

bool run_record_step(Run *run, const StepOutcome *outcome, Json *line, Error *err) {
    RunPosition *position = &run->position;
    const bool updated = isfinite(outcome->norm) && losses_are_finite(&outcome->totals);
    position->iteration++;
    position->rows += outcome->rows;
    position->tokens += outcome->totals.real_tokens;
    position->optimiser = run->optimiser->state;
    if (updated) position->scheduled_rows += outcome->scheduled_rows;

    add_training_metrics(run, outcome, line);
    if (!review_layers(run->model, run->options, outcome->totals.real_tokens, updated, line, err)) return false;
    add_speed(run, outcome, line);
    run->latest = (StepFacts){
        .iteration = position->iteration,
        .last_iteration = run->data.length.iterations,
        .rows = outcome->rows,
        .consumed_rows = position->rows,
        .seconds = seconds_now() - outcome->started,
        .next_rate = schedule_rates(&run->schedule, position->scheduled_rows).rate,
        .loss_scale = position->optimiser.loss_scale,
    };
    return non_finite_report(run, outcome, line, err);
}

/* Only `train` knows its rows beforehand. */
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
