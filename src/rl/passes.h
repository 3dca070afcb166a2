/* Samples through the model, packed into micro-batches in their order: their scores, or the gradient of any loss of
 * those. Dropout is off. All ranks make the same calls, each with its own samples or none. */
#pragma once

#include "rl/sample.h"
#include "train/step.h"

typedef struct SamplePasses {
    double temperature;  /* divides the logits; 0 means 1 */
    int64_t max_tokens;  /* of a micro-batch, unless one sample is longer */
    int64_t max_samples; /* of a micro-batch; 0: no limit */
    bool groups_apart;   /* a micro-batch holds samples of one group only */
    bool without_adapters;
    bool replays_routes; /* samples that have routes follow them */
    bool records_routes; /* when scoring: the experts that were chosen go to each sample's `routes` */
} SamplePasses;

/* Reads --rollout-temperature. */
bool samples_read_temperature(const Options *options, SamplePasses *passes, Error *err);

/* Fills every sample's `logprobs`, and its `entropies` unless that is NULL. */
bool samples_score(Model *model, const SamplePasses *passes, Sample *samples, int64_t count, Error *err);

/* Writes the loss's gradients with respect to a sample's fresh `logprobs` and `entropies`, which start as zeros. */
typedef void (*SampleLoss)(const Sample *sample, float *d_logprobs, float *d_entropies, void *context);

typedef struct SampleObjective {
    SampleLoss loss;
    void *context;
    double loss_scale; /* the optimiser's, which multiplies every gradient */
    /* Optional: the counts of the whole step, on all ranks, from samples_add_counts. With them, layers keep their
     * statistics for review_layers, and the routers' and MTP's losses are added. */
    const Totals *step;
    bool ends_step; /* the update comes next, so the ranks may start to sum their gradients */
} SampleObjective;

/* Adds the samples' real tokens, and each depth's learnt tokens, to `totals`. */
void samples_add_counts(const Model *model, const Sample *samples, int64_t count, Totals *totals);

/* As samples_score, and adds the objective's gradient to the parameters'. `totals`, if given, gets the samples' counts
 * and cross-entropies added. The backward pass is queued, not finished. */
bool samples_backward(Model *model, const SamplePasses *passes, const SampleObjective *objective, Sample *samples,
                      int64_t count, Totals *totals, Error *err);

/* The pass that samples_backward runs on a micro-batch of `tokens`, with a `step`. */
Pass *samples_training_pass(Model *model, const SamplePasses *passes, int64_t tokens);
