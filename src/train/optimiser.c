#include "train/optimiser.h"

#include <math.h>

#include "base/log.h"
#include "graph/buckets.h"

/* This rank's part of the sum for each group that is clipped together. Parts that lie end to end are taken at once. */
static void launch_sums_of_squares(ParamStore *params, UpdateScalars *scalars, Launch *launch) {
    size_t most_scratch = 0;
    buckets_arrange(params);
    for (int64_t i = 0; i < params->buckets.count;) {
        const Bucket *bucket = params->buckets.items[i++];
        const Param *param = bucket->params.items[0];
        if (param->frozen || bucket->instances->rank > 0) continue;
        SumSquares sum = {launch->measuring ? (const float *)MEASURING_ADDRESS : bucket_own_gradients(bucket),
                          bucket_own(bucket).count, &scalars->gradient_squares[param->clipped_apart]};
        for (; params->mesh->layout.ranks == 1 && i < params->buckets.count; i++) {
            const Bucket *next = params->buckets.items[i];
            if (next->params.items[0]->clipped_apart != param->clipped_apart) break;
            if (!next->params.items[0]->frozen) sum.count += next->count;
        }
        launch->scratch_used = 0;
        if (sum.count > 0) launch->device->kernels->sum_squares(launch, &sum);
        if (launch->scratch_used > most_scratch) most_scratch = launch->scratch_used;
    }
    launch->scratch_used = most_scratch;
}

size_t optimiser_workspace_bytes(ParamStore *params, const Options *options) {
    Launch measuring = {.device = params->device, .measuring = true, .scratch = MEASURING_ADDRESS};
    launch_sums_of_squares(params, (UpdateScalars *)MEASURING_ADDRESS, &measuring);
    const MuonConfig muon = muon_configure(options, params->device);
    return (size_t)max_i64((int64_t)measuring.scratch_used, (int64_t)muon_scratch_bytes(&muon, params));
}

static void warn_of_idle_flags(const ParamStore *params, const Options *options) {
    Json *all = options_to_json(options, TRAIT_RUN);
    const bool clips = options_switch(options, "qk-clip");
    json_object_object_foreach(all, name, value) {
        (void)value;
        if (!options_given(options, name)) continue;
        if (!params->muon && text_starts_with(name, "muon-")) {
            log_warning("--%s has no effect without --optimizer muon.", name);
        }
        if (!clips && text_starts_with(name, "qk-clip-")) log_warning("--%s has no effect without --qk-clip.", name);
    }
    json_object_put(all);
    bool normalised = false;
    for (int64_t i = 0; i < params->list.count; i++) normalised |= params->list.items[i]->spec.role == ROLE_QK_NORM;
    if (clips && normalised) {
        log_warning("--qk-layernorm undoes --qk-clip in attention layers: the norms restore the size of q and k.");
    }
}

static bool check_loss_scale(const Options *options, bool scaled, Error *err) {
    if (options_has(options, "loss-scale")) return scaled || user_error(err, "--loss-scale is for --fp16 only.");
    const double least = options_number(options, "min-loss-scale"),
                 first = options_number(options, "initial-loss-scale");
    return !scaled || least <= first ||
           user_error(err, "--min-loss-scale is %g, above --initial-loss-scale, %g.", least, first);
}

static void release_optimiser(void *resource) {
    const Optimiser *optimiser = resource;
    optimiser->params->device->release(optimiser->params->device, optimiser->scalars);
}

Optimiser *optimiser_new(Arena *arena, ParamStore *params, Workspace *workspace, const Options *options, Error *err) {
    const bool scaled = params->precision == DTYPE_F16, fixed = options_has(options, "loss-scale");
    if (!check_loss_scale(options, scaled, err) ||
        !workspace_reserve(workspace, optimiser_workspace_bytes(params, options), err)) {
        return NULL;
    }
    warn_of_idle_flags(params, options);
    Device *device = params->device;
    Optimiser *optimiser = ARENA_NEW(arena, Optimiser);
    *optimiser = (Optimiser){
        .params = params,
        .workspace = workspace,
        .state.loss_scale = scaled ? options_number(options, fixed ? "loss-scale" : "initial-loss-scale") : 1,
        .beta1 = options_number(options, "adam-beta1"),
        .beta2 = options_number(options, "adam-beta2"),
        .eps = options_number(options, "adam-eps"),
        .max_norm = options_number(options, "clip-grad"),
        .muon = muon_configure(options, device),
        .scale_adapts = scaled && !fixed,
        .min_scale = options_number(options, "min-loss-scale"),
        .scale_window = options_int(options, "loss-scale-window"),
        .hysteresis = options_int(options, "hysteresis"),
        .tallies_gradient = options_switch(options, "log-num-zeros-in-grad"),
        .tallies_weights = options_switch(options, "log-params-norm"),
        .scalars = device->allocate(device, sizeof(UpdateScalars)),
    };
    if (!optimiser->scalars) {
        error_set(err, ERROR_SYSTEM, "%s is out of memory.", device->description);
        return NULL;
    }
    arena_defer(arena, release_optimiser, optimiser);
    if ((optimiser->tallies_gradient || optimiser->tallies_weights) && !device->is_host)
        log_warning(
            "--log-params-norm and --log-num-zeros-in-grad copy the model to the host at every step, which is slow.");
    return optimiser;
}

void optimiser_restore(Optimiser *optimiser, const OptimiserState *state, bool has_loss_scale) {
    if (optimiser->scale_adapts && has_loss_scale) optimiser->state = *state;
    optimiser->state.updates = state->updates;
}

static void queue_norm(const Optimiser *optimiser, const UpdateScalars *scalars) {
    Device *device = optimiser->params->device;
    Launch launch = {.device = device, .scratch = optimiser->workspace->memory};
    params_settle_gradients(optimiser->params);
    device->upload(device, optimiser->scalars, scalars, sizeof *scalars);
    launch_sums_of_squares(optimiser->params, optimiser->scalars, &launch);
    all_reduce_doubles(mesh_group(optimiser->params->mesh, AXES_ALL), optimiser->scalars->gradient_squares,
                       CLIP_GROUPS);
}

static bool await_norm(Optimiser *optimiser, double *norm, Error *err) {
    Device *device = optimiser->params->device;
    UpdateScalars scalars = {0};
    device->download(device, &scalars, optimiser->scalars, sizeof scalars);
    if (!device->wait(device, err)) return false;
    optimiser->apart_norm = sqrt(scalars.gradient_squares[1]) * scalars.gradient_scale;
    *norm = isfinite(optimiser->apart_norm) ? sqrt(scalars.gradient_squares[0]) * scalars.gradient_scale
                                            : optimiser->apart_norm;
    return true;
}

static void queue_update(const Optimiser *optimiser, Param *param) {
    Device *device = optimiser->params->device;
    const Extent held = param_held(param, ARRAY_MASTER);
    const bool leaves_some = held.count < param_held(param, ARRAY_GRADIENT).count;
    param->gradient_stale = leaves_some || (held.count > 0 && !param->by_muon && param_goes_stale(param));
    if (held.count == 0) return;
    const Update update = {
        .scalars = optimiser->scalars,
        .clip_group = param->clipped_apart,
        .rate_group = param->spec.role == ROLE_VOCABULARY,
        .decays = param->decays,
        .master = param->arrays[ARRAY_MASTER],
        .gradient = param_element(param, ARRAY_GRADIENT, held.first),
        .working = param_working_copy(param),
    };
    if (param->by_muon) {
        muon_queue(&optimiser->muon, device, param, &update, optimiser->workspace->memory);
        return;
    }
    const AdamW adamw = {
        .update = update,
        .beta1 = (float)optimiser->beta1,
        .beta2 = (float)optimiser->beta2,
        .eps = (float)optimiser->eps,
        .beta1_complement = (float)(1 - optimiser->beta1),
        .beta2_complement = (float)(1 - optimiser->beta2),
        .m = param->arrays[ARRAY_FIRST_MOMENT],
        .v = param->arrays[ARRAY_SECOND_MOMENT],
        .count = held.count,
        .leaves_gradient = param->gradient_stale,
    };
    device->kernels->adamw(&(Launch){.device = device}, &adamw);
}

/* One bucket's new weights travel while the next are updated. */
static void queue_updates(const Optimiser *optimiser) {
    const ParamStore *params = optimiser->params;
    for (int64_t b = 0; b < params->buckets.count; b++) {
        Bucket *bucket = params->buckets.items[b];
        if (bucket->params.items[0]->frozen) continue;
        for (int64_t i = 0; i < bucket->params.count; i++) queue_update(optimiser, bucket->params.items[i]);
        bucket_start_refresh(bucket);
    }
    for (int64_t b = 0; b < params->buckets.count; b++) ticket_await(&params->buckets.items[b]->weights);
}

static void adapt_loss_scale(Optimiser *optimiser, bool overflowed) {
    OptimiserState *state = &optimiser->state;
    if (overflowed) {
        state->good_steps = 0;
        if (++state->overflows >= optimiser->hysteresis)
            state->loss_scale = fmax(state->loss_scale / 2, optimiser->min_scale);
    } else if (++state->good_steps >= optimiser->scale_window) {
        state->good_steps = state->overflows = 0;
        state->loss_scale *= 2;
    }
}

bool optimiser_step(Optimiser *optimiser, StepRates rates, double *norm, Error *err) {
    const double step = (double)(optimiser->state.updates + 1);
    const UpdateScalars scalars = {
        .gradient_squares = {rates.vetoed ? NAN : 0},
        .gradient_scale = 1 / optimiser->state.loss_scale,
        .max_norm = (float)optimiser->max_norm,
        .learning_rates = {(float)rates.rate, (float)rates.vocabulary_rate},
        .weight_decay = (float)rates.weight_decay,
        .first_correction = (float)(1 - pow(optimiser->beta1, step)),
        .second_correction = (float)(1 - pow(optimiser->beta2, step)),
    };
    buckets_sum_gradients(optimiser->params);
    queue_norm(optimiser, &scalars);
    if (optimiser->tallies_gradient && !tally_array(optimiser->params, ARRAY_GRADIENT, &optimiser->gradient_tally, err))
        return false;
    queue_updates(optimiser);
    if (!await_norm(optimiser, norm, err)) return false;
    if (optimiser->tallies_weights && !tally_array(optimiser->params, ARRAY_MASTER, &optimiser->weight_tally, err))
        return false;
    if (isfinite(*norm)) optimiser->state.updates++;
    if (optimiser->scale_adapts) adapt_loss_scale(optimiser, !isfinite(*norm));
    return true;
}

bool optimiser_clear_gradients(Optimiser *optimiser, Error *err) {
    Optimiser copy = *optimiser;
    copy.tallies_gradient = copy.tallies_weights = false;
    double norm;
    return optimiser_step(&copy, (StepRates){.vetoed = true}, &norm, err);
}

bool optimiser_scale_gradients(Optimiser *optimiser, double factor, double *norm, Error *err) {
    ParamStore *params = optimiser->params;
    buckets_sum_gradients(params);
    params_settle_gradients(params);
    for (int64_t i = 0; i < params->buckets.count; i++) {
        const Bucket *bucket = params->buckets.items[i];
        float *gradients = bucket->arrays[ARRAY_GRADIENT];
        if (gradients)
            add_floats(params->device, gradients, NULL, bucket_held(bucket, ARRAY_GRADIENT).count, (float)factor);
    }
    queue_norm(optimiser, &(UpdateScalars){.gradient_scale = 1});
    return await_norm(optimiser, norm, err);
}
