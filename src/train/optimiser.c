#include "train/optimiser.h"

#include <math.h>

static void launch_sum_of_squares(const Optimiser *optimiser, Launch *launch) {
    const ParamStore *params = optimiser->params;
    const SumSquares sum = {params->gradients, params->gradient_count, &optimiser->scalars->gradient_squares};
    launch->device->kernels->sum_squares(launch, &sum);
}

static void release_optimiser(void *resource) {
    const Optimiser *optimiser = resource;
    optimiser->params->device->release(optimiser->params->device, optimiser->scalars);
}

Optimiser *optimiser_new(Arena *arena, ParamStore *params, const Options *options, Error *err) {
    const bool scaled = params->precision == DTYPE_F16, fixed = options_has(options, "loss-scale");
    if (fixed && !scaled) {
        error_set(err, ERROR_USER, "--loss-scale is for --fp16 only.");
        return NULL;
    }
    Optimiser *optimiser = ARENA_NEW(arena, Optimiser);
    *optimiser = (Optimiser){
        .params = params,
        .state.loss_scale = scaled ? options_number(options, fixed ? "loss-scale" : "initial-loss-scale") : 1,
        .beta1 = options_number(options, "adam-beta1"),
        .beta2 = options_number(options, "adam-beta2"),
        .eps = options_number(options, "adam-eps"),
        .max_norm = options_number(options, "clip-grad"),
        .scale_adapts = scaled && !fixed,
        .min_scale = options_number(options, "min-loss-scale"),
        .scale_window = options_int(options, "loss-scale-window"),
        .hysteresis = options_int(options, "hysteresis"),
        .scalars = (UpdateScalars *)MEASURING_ADDRESS,
    };
    Device *device = params->device;
    Launch measuring = {.device = device, .measuring = true, .scratch = MEASURING_ADDRESS};
    launch_sum_of_squares(optimiser, &measuring);
    optimiser->scalars = device->allocate(device, DEVICE_ALIGNMENT + measuring.scratch_used);
    if (!optimiser->scalars) {
        error_set(err, ERROR_SYSTEM, "%s is out of memory.", device->description);
        return NULL;
    }
    optimiser->scratch = (char *)optimiser->scalars + DEVICE_ALIGNMENT;
    arena_defer(arena, release_optimiser, optimiser);
    return optimiser;
}

static void queue_norm(const Optimiser *optimiser, const UpdateScalars *scalars) {
    Device *device = optimiser->params->device;
    device->upload(device, optimiser->scalars, scalars, sizeof *scalars);
    launch_sum_of_squares(optimiser, &(Launch){.device = device, .scratch = optimiser->scratch});
}

static bool await_norm(const Optimiser *optimiser, double *norm, Error *err) {
    Device *device = optimiser->params->device;
    UpdateScalars scalars = {0};
    device->download(device, &scalars, optimiser->scalars, sizeof scalars);
    if (!device->wait(device, err)) return false;
    *norm = sqrt(scalars.gradient_squares) * scalars.gradient_scale;
    return true;
}

static void queue_adamw(const Optimiser *optimiser, const Param *param) {
    const AdamW update = {
        .scalars = optimiser->scalars,
        .beta1 = (float)optimiser->beta1,
        .beta2 = (float)optimiser->beta2,
        .eps = (float)optimiser->eps,
        .beta1_complement = (float)(1 - optimiser->beta1),
        .beta2_complement = (float)(1 - optimiser->beta2),
        .decays = param->decays,
        .master = param->arrays[ARRAY_MASTER],
        .gradient = param->arrays[ARRAY_GRADIENT],
        .m = param->arrays[ARRAY_FIRST_MOMENT],
        .v = param->arrays[ARRAY_SECOND_MOMENT],
        .working = param_working_copy(param),
        .count = param->count,
    };
    Launch launch = {.device = optimiser->params->device};
    launch.device->kernels->adamw(&launch, &update);
}

static void adapt_loss_scale(Optimiser *optimiser, bool overflowed) {
    OptimiserState *state = &optimiser->state;
    if (overflowed) {
        state->good_steps = 0;
        if (++state->overflows >= optimiser->hysteresis)
            state->loss_scale = fmax(state->loss_scale / 2, optimiser->min_scale);
    } else if (++state->good_steps == optimiser->scale_window) {
        state->good_steps = state->overflows = 0;
        state->loss_scale *= 2;
    }
}

bool optimiser_step(Optimiser *optimiser, double rate, double weight_decay, double *norm, Error *err) {
    const double step = (double)(optimiser->state.updates + 1);
    const UpdateScalars scalars = {
        .gradient_scale = (float)(1 / optimiser->state.loss_scale),
        .max_norm = (float)optimiser->max_norm,
        .learning_rate = (float)rate,
        .weight_decay = (float)weight_decay,
        .first_correction = (float)(1 - pow(optimiser->beta1, step)),
        .second_correction = (float)(1 - pow(optimiser->beta2, step)),
    };
    queue_norm(optimiser, &scalars);
    const ParamStore *params = optimiser->params;
    for (int64_t i = 0; i < params->list.count; i++) {
        if (!params->list.items[i]->frozen) queue_adamw(optimiser, params->list.items[i]);
    }
    if (!await_norm(optimiser, norm, err)) return false;
    if (isfinite(*norm)) optimiser->state.updates++;
    if (optimiser->scale_adapts) adapt_loss_scale(optimiser, !isfinite(*norm));
    return true;
}

bool optimiser_scale_gradients(Optimiser *optimiser, double factor, double *norm, Error *err) {
    enum { ROW = DEVICE_ALIGNMENT / sizeof(float) }; /* every gradient is padded to this */
    const ParamStore *params = optimiser->params;
    const Matrix all = matrix_dense(params->gradients, params->gradient_count / ROW, ROW, DTYPE_F32);
    Launch launch = {.device = params->device};
    launch.device->kernels->combine(&launch, &(Combine){.a = all, .y = all, .scale = (float)factor});
    queue_norm(optimiser, &(UpdateScalars){.gradient_scale = 1});
    return await_norm(optimiser, norm, err);
}
