/* Clipping, AdamW and Muon on the fp32 master weights, and fp16's loss scale. */
#pragma once

#include "graph/program.h"
#include "train/muon.h"
#include "train/tally.h"

/* What, beside the moments, a checkpoint keeps. */
typedef struct OptimiserState {
    int64_t updates;
    double loss_scale; /* the loss is multiplied by this; 1 unless the precision is fp16 */
    int64_t good_steps, overflows;
} OptimiserState;

typedef struct Optimiser {
    ParamStore *params;
    Workspace *workspace; /* a step's scratch lies where the activations were */
    OptimiserState state;
    double beta1, beta2, eps, max_norm;
    MuonConfig muon;
    bool scale_adapts;
    double min_scale;
    int64_t scale_window, hysteresis;
    UpdateScalars *scalars; /* on the device */
    double apart_norm;      /* at the last step, of the gradients that are clipped apart */
    bool tallies_gradient, tallies_weights;
    ArrayTally gradient_tally, weight_tally; /* of the last step */
} Optimiser;

/* The workspace that a step takes. The parameters need not be allocated. */
size_t optimiser_workspace_bytes(ParamStore *params, const Options *options);

/* Its device memory is released with `arena`. The parameters must have gradients, and for optimiser_step moments. */
Optimiser *optimiser_new(Arena *arena, ParamStore *params, Workspace *workspace, const Options *options, Error *err);

/* Goes on from a checkpoint's state. A fixed loss scale stays as the options have it. */
void optimiser_restore(Optimiser *optimiser, const OptimiserState *state, bool has_loss_scale);

typedef struct StepRates {
    double rate;
    double vocabulary_rate; /* of the embedding and the output layer */
    double weight_decay;
    bool vetoed; /* the step is treated as if its gradient were not finite */
} StepRates;

/* Sums the gradients over the ranks, updates the weights, clears the gradients and waits for the device. `*norm` is the
 * gradient's, before clipping and without what is clipped apart. If any gradient is not finite, neither is `*norm`, and
 * the weights stay as they were. */
bool optimiser_step(Optimiser *optimiser, StepRates rates, double *norm, Error *err);

/* Leaves the gradients as a step does, and changes nothing else. */
bool optimiser_clear_gradients(Optimiser *optimiser, Error *err);

/* Sums the gradients over the ranks, multiplies them by `factor` and returns their norm. */
bool optimiser_scale_gradients(Optimiser *optimiser, double factor, double *norm, Error *err);
