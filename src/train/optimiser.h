/* Clipping and AdamW on the fp32 master weights, and fp16's loss scale. */
#pragma once

#include "graph/params.h"
#include "options/options.h"

/* What, beside the moments, a checkpoint keeps. */
typedef struct OptimiserState {
    int64_t updates;
    double loss_scale; /* the loss is multiplied by this; 1 unless the precision is fp16 */
    int64_t good_steps, overflows;
} OptimiserState;

typedef struct Optimiser {
    ParamStore *params;
    OptimiserState state;
    double beta1, beta2, eps, max_norm;
    bool scale_adapts;
    double min_scale;
    int64_t scale_window, hysteresis;
    UpdateScalars *scalars; /* these two are on the device */
    char *scratch;
} Optimiser;

/* Its device memory is released with `arena`. The parameters must have gradients, and for optimiser_step moments. */
Optimiser *optimiser_new(Arena *arena, ParamStore *params, const Options *options, Error *err);

/* Updates the weights, clears the gradients and waits for the device. `*norm` is the gradient's, before clipping. If it
 * is not finite the weights stay as they were. */
bool optimiser_step(Optimiser *optimiser, double rate, double weight_decay, double *norm, Error *err);

/* Multiplies all gradients by `factor` and returns their norm. */
bool optimiser_scale_gradients(Optimiser *optimiser, double factor, double *norm, Error *err);
