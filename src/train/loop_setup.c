/* What `train` adds to the setting up of a run: its rows, and their memory. */
#include "base/log.h"
#include "kernels/host.h"
#include "train/run.h"

/* A run that will not fit is refused before it starts, with a setting that would. */
static bool check_fit(Run *run, Error *err) {
    Model *model = run->model;
    const int64_t micro = run->data.length.micro_rows, length = run->data.seq_length;
    const size_t free_bytes = model->device->memory_bytes;
    run->peak_bytes = training_peak_bytes(model, training_pass(model, micro, length), run->options);
    double most = (double)run->peak_bytes;
    host_max(mesh_group(model->mesh, AXES_ALL), &most, 1);
    if (run->peak_bytes <= free_bytes) {
        run->peak_bytes = (size_t)most;
        return true;
    }

    const char *mend = "Use a shorter --seq-length, or --recompute-granularity full.";
    if (params_bytes(model->params, NEED_OPTIMISER) + optimiser_workspace_bytes(model->params, run->options) >
        free_bytes)
        mend = "The weights and the optimiser alone are too large.";
    for (int64_t rows = 1; rows < micro; rows++) {
        if (micro % rows != 0) continue;
        if (training_peak_bytes(model, training_pass(model, rows, length), run->options) > free_bytes) break;
        mend = arena_printf(model->arena, "Pass --micro-batch-size %lld, which fits.", (long long)rows);
    }
    return run_report_no_room(run, free_bytes, mend, err);
}

/* A step's rows are all in the host's memory at once, whatever the device. */
static bool check_rows_fit(const Run *run, Error *err) {
    const RunData *data = &run->data;
    const int64_t rows = run_data_rows_in_hand(run->options, data);
    const double needed = stepper_host_bytes(run->model, data->length.micro_rows, data->seq_length, rows);
    const double free_bytes = (double)host_free_memory();
    const char *flag =
        options_has(run->options, "step-batch-size-schedule") ? "step-batch-size-schedule" : "global-batch-size";
    const bool fits =
        needed <= free_bytes ||
        user_error(err,
                   "a step's %lld rows of %d tokens need %s of the host's memory, but it has %s free.\n"
                   "Lower --%s, which counts rows, not tokens.",
                   (long long)rows, data->seq_length, human_bytes(needed).text, human_bytes(free_bytes).text, flag);
    return host_agree(mesh_group(run->model->mesh, AXES_ALL), fits, err);
}

static void announce(const Run *run) {
    const RunData *data = &run->data;
    run_announce_model(run);
    if (options_switch(run->options, "mock-data")) {
        log_info("Data:   random tokens");
    } else {
        log_info("Data:   %s tokens, %s", human_count((double)dataset_epoch_tokens(data->dataset, PART_TRAIN)).text,
                 dataset_is_sft(data->dataset) ? "packed as whole documents" : "as one stream");
    }
    log_info("Run:    %lld steps of %lld rows of %d tokens, %lld at a time, peak rate %g",
             (long long)data->length.iterations, (long long)largest_step_rows(&data->length), data->seq_length,
             (long long)data->length.micro_rows, run->schedule.peak);
}

Run *run_open(Arena *arena, Options *options, Error *err) {
    static const double fine_tuning_rate = 1e-5, adapter_rate = 1e-4;
    Run *run = run_open_model(arena, options, err);
    if (!run) return NULL;
    Model *model = run->model;
    if (!model_place(model, options, false, err) || !run_data_for_model(arena, options, model, &run->data, err) ||
        !check_rows_fit(run, err) || !run_data_order(options, &run->data, err)) {
        return NULL;
    }
    if (model->lora || model->source.weights.count > 0 || dataset_is_sft(run->data.dataset)) {
        options_derive_number(options, "lr", model->lora ? adapter_rate : fine_tuning_rate);
    }
    const RunLength *length = &run->data.length;
    if (!schedule_resolve(options, length, &run->schedule, err) ||
        !run_identify(arena, run, dataset_fingerprint(run->data.dataset), err) || !check_fit(run, err)) {
        return NULL;
    }
    announce(run);
    run->stepper = stepper_new(model, run->data.dataset, length->micro_rows, run->data.seq_length,
                               run_data_rows_in_hand(options, &run->data));
    const bool ok = run_load_state(arena, run, err) &&
                    program_load(run->stepper->training->passes[0]->program, model->workspace, err) &&
                    run_open_outputs(arena, run, err);
    return ok ? run : NULL;
}
