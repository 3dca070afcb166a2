#include "base/log.h"
#include "base/random.h"
#include "model/shared_output.h"
#include "train/facts.h"
#include "train/megatron_resume.h"
#include "train/run.h"
#include "train/run_directory.h"
#include "train/saved_schedule.h"

/* The options with `trait`, less those that name files, whose contents have fingerprints. Defaults are left out, so
 * that a later release with more options still takes the run for the same. */
static Json *identifying_options(Arena *arena, const Options *options, OptionTrait trait) {
    static const char *const paths[] = {"data-path", "train-data-path", "valid-data-path", "data-args-path",
                                        "tokenizer-model"};
    Json *all = json_owned(arena, options_to_json(options, trait)),
         *chosen = json_owned(arena, json_object_new_object());
    const Json *defaults = json_owned(arena, options_to_json(options_new(arena), trait));
    json_object_object_foreach(all, name, value) {
        if (!json_object_equal(value, json_get(defaults, name)))
            json_object_object_add(chosen, name, json_object_get(value));
    }
    for (size_t i = 0; i < COUNT(paths); i++) json_object_object_del(chosen, paths[i]);
    return chosen;
}

/* Hosts with different files under one name would otherwise train on in silence, or wait for each other. */
static bool check_ranks_agree(const Run *run, const Checkpoint *resumed, Error *err) {
    enum { FACTS = 5 };
    static const char *const differences[FACTS] = {"another kind of device", "another model", "other data",
                                                   "other flags", "another newest checkpoint"};
    const RunIdentity *identity = &run->identity;
    const uint64_t own[FACTS] = {
        run->model->device->is_host, random_key(identity->start, json_line(run->model->config->description)),
        identity->data, random_key(random_key(0, json_line(identity->run_options)), json_line(identity->data_options)),
        resumed ? (uint64_t)resumed->position.iteration : 0};
    uint64_t first[FACTS];
    Group *all = mesh_group(run->model->mesh, AXES_ALL);
    host_broadcast(all, memcpy(first, own, sizeof own), sizeof first, 0);
    bool ok = true;
    for (int i = 0; i < FACTS && ok; i++) {
        ok = own[i] == first[i] || user_error(err,
                                              "rank %d has %s than rank 0.\nGive every host the same command and "
                                              "files, and a --save that they share.",
                                              all->rank, differences[i]);
    }
    return host_agree(all, ok, err);
}

bool run_identify(Arena *arena, Run *run, uint64_t data_fingerprint, Error *err) {
    const Starts *starts = &run->starts;
    run->identity = (RunIdentity){
        .start = starts->loaded ? starts->loaded->identity.start : model_source_fingerprint(&run->model->source),
        .data = data_fingerprint,
        .iterations = run->data.length.iterations,
        .scales_loss = run->model->params->precision == DTYPE_F16,
        .saves_moments = !options_switch(run->options, "no-save-optim"),
        .run_options = identifying_options(arena, run->options, TRAIT_RUN),
        .data_options = identifying_options(arena, run->options, TRAIT_DATA),
    };
    if (options_has(run->options, "prompt-data") && options_switch(run->options, "calculate-per-token-loss")) {
        /* Only in rl does it change the updates. */
        json_set_bool(run->identity.run_options, "calculate-per-token-loss", true);
    }
    const Checkpoint *resumed = starts_resumed(starts);
    if (!check_ranks_agree(run, resumed, err)) return false;
    const bool adopts = options_switch(run->options, "use-checkpoint-opt-param-scheduler") && !starts->fresh_optimiser;
    if (!resumed) {
        return !starts->from_megatron ||
               (megatron_resume_position(run, err) && (!adopts || adopt_megatron_schedule(arena, run, err)));
    }
    run->position = resumed->position;
    if (starts->fresh_optimiser) run->position.scheduled_rows = 0;
    if (adopts) adopt_schedule_options(run, resumed->identity.run_options);
    return checkpoint_check(resumed, run->model, &run->identity, run->options, !starts->fresh_optimiser, err) &&
           (!adopts || adopt_own_schedule(arena, run, resumed, err));
}

bool run_report_no_room(const Run *run, size_t free_bytes, const char *mend, Error *err) {
    return user_error(err, "this run needs %s, but %s has %s free.\n%s", human_bytes((double)run->peak_bytes).text,
                      run->model->device->description, human_bytes((double)free_bytes).text, mend);
}

bool run_load_state(Arena *arena, Run *run, Error *err) {
    const Checkpoint *resumed = starts_resumed(&run->starts);
    Model *model = run->model;
    if (!params_allocate(model->params, NEED_OPTIMISER, err)) return false;
    run->optimiser = optimiser_new(arena, model->params, model->workspace, run->options, err);
    if (!run->optimiser) return false;
    const bool fresh = run->starts.fresh_optimiser;
    if (!resumed) {
        return model_load_weights(model, err) &&
               (!run->starts.from_megatron || fresh || megatron_resume_optimiser(run, err));
    }
    log_info("Resuming from %s.", resumed->path);
    if (fresh) return checkpoint_restore_weights(resumed, model, err);
    optimiser_restore(run->optimiser, &resumed->position.optimiser, resumed->identity.scales_loss);
    return checkpoint_restore(resumed, model, err);
}

/* Leaves the directory as if the run had ended cleanly at the checkpoint that it goes on from. */
static bool settle_directory(const Run *run, const char *save, Error *err) {
    const Checkpoint *saved = run->starts.saved;
    return run_directory_tidy(save, saved ? run->starts.damaged : (StringList){0}, err) &&
           (!saved ||
            run_directory_advance(save, saved->position.iteration, retention_from_options(run->options), err));
}

static bool open_files(Arena *arena, Run *run, Error *err) {
    const char *save = options_text(run->options, "save"), *metrics = options_text(run->options, "metrics-file");
    if (save) {
        Json *resolved = json_owned(arena, options_to_json(run->options, 0));
        json_object_object_foreach(run->model->config->description, name, value) {
            json_object_object_add(resolved, name, json_object_get(value));
        }
        json_object_object_del(resolved, "wandb-key"); /* a secret */
        if (!settle_directory(run, save, err) ||
            !json_write_file(path_join(arena, save, RUN_OPTIONS_FILE), resolved, err) ||
            !facts_write(arena, run, save, err))
            return false;
        if (!metrics) metrics = path_join(arena, save, METRICS_FILE);
    }
    if (metrics) run->metrics = metrics_open(arena, metrics, run->position.iteration, err);
    return !metrics || run->metrics;
}

/* No rank may still be looking for a checkpoint when rank 0 starts to write. */
bool run_open_outputs(Arena *arena, Run *run, Error *err) {
    Mesh *mesh = run->model->mesh;
    if (!host_agree(mesh_group(mesh, AXES_ALL), true, err) || !on_first_rank(mesh, open_files(arena, run, err), err))
        return false;
    run->dashboard =
        dashboard_open(arena, run->options, run->position.iteration, mesh->layout.ranks, mesh->rank == 0, err);
    if (!host_agree(mesh_group(mesh, AXES_ALL), run->dashboard != NULL, err)) return false;
    if (!options_has(run->options, "save")) return true;
    run->saver = saver_new(arena, run->model->params, run->options, err);
    return run->saver != NULL;
}

void run_announce_model(const Run *run) {
    const Model *model = run->model;
    log_info("Model:  %s, hidden size %lld, %lld ids, %s parameters", model->config->whole_pattern,
             (long long)model->config->shared.hidden, (long long)model->config->vocabulary,
             human_count((double)params_count(model->params)).text);
    log_info("Device: %s, %s, %s planned", model->device->description, dtype_name(model->params->precision),
             human_bytes((double)run->peak_bytes).text);
    const RankLayout *layout = &model->mesh->layout;
    if (layout->ranks > 1) log_info("Ranks:  %d: %s", layout->ranks, layout_text(model->arena, layout));
}

static bool check_saving_flags(const Options *options, Error *err) {
    static const char *const need_save[] = {"save-interval", "keep-last", "save-retain-interval", "save-buffer-gb"};
    for (size_t i = 0; i < COUNT(need_save) && !options_has(options, "save"); i++) {
        if (options_given(options, need_save[i])) log_warning("--%s has no effect without --save.", need_save[i]);
    }
    return !options_switch(options, "finetune") || options_has(options, "load") || options_has(options, "model") ||
           options_has(options, "pretrained-checkpoint") || user_error(err, "--finetune needs --load or --model.");
}

Run *run_open_model(Arena *arena, Options *options, Error *err) {
    Run *run = ARENA_NEW(arena, Run);
    run->options = options;
    run->stopping = stopping_start(arena, options);
    if (!check_saving_flags(options, err) || !find_starts(arena, options, &run->starts, err)) return NULL;
    run->model = model_open(arena, options, run->starts.model, HUB_WITH_WEIGHTS, err);
    return run->model ? run : NULL;
}
