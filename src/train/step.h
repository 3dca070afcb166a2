/* Many rows through the model, a micro-batch at a time: a step's gradient, or a validation. */
#pragma once

#include "data/dataset.h"
#include "train/pipeline.h"

typedef struct Stepper {
    Model *model;
    Dataset *dataset;
    Pipeline *training, *validation;
    int64_t micro_rows, seq_length;
    int64_t step_rows, capacity; /* the most rows in a step, and of those this data rank's */
    Row **rows;                  /* [capacity] */
    float *logprobs;             /* [depths + 1, capacity, seq_length] */
    Feed *feeds;
    Pipeline *last_used; /* that the rows in hand went through */
    int64_t count;       /* of the rows in hand */
} Stepper;

/* Sums over some rows. */
typedef struct Totals {
    Loss losses[MAX_PREDICTIONS]; /* by depth */
    int64_t real_tokens;
    double squared_lengths; /* of the documents */
} Totals;

/* The pass that trains on `micro_rows` rows at a time; in a pipeline, that of this stage's first chunk. */
Pass *training_pass(Model *model, int64_t micro_rows, int64_t seq_length);

/* This rank's device memory of training with that pass: the parameters, and the workspace that it shares with the
 * optimiser. */
size_t training_peak_bytes(Model *model, const Pass *training, const Options *options);

/* The host memory that this rank fills with the rows of a step. */
double stepper_host_bytes(const Model *model, int64_t micro_rows, int64_t seq_length, int64_t step_rows);

/* `step_rows` is the most rows in a step. Lives as long as the model. */
Stepper *stepper_new(Model *model, Dataset *dataset, int64_t micro_rows, int64_t seq_length, int64_t step_rows);

/* Queues the work that adds, to the gradients, that of `loss_scale` times the mean loss over all learnt tokens of
 * training rows [first, first + count). After the device's `wait`, stepper_add_totals has the loss. */
bool stepper_queue_gradient(Stepper *stepper, int64_t first, int64_t count, double loss_scale, Error *err);

/* Every rank must call it, and all get the sums over all rows. */
void stepper_add_totals(const Stepper *stepper, Totals *totals);

/* Adds the places of the documents in the rows that were queued last. The rows whose loss is not finite come first.
 * Every rank must call it. */
bool stepper_name_documents(const Stepper *stepper, int64_t first, int64_t count, Arena *arena, StringList *places,
                            Error *err);

bool stepper_validate(Stepper *stepper, DataPart part, int64_t first, int64_t count, Totals *totals, Error *err);

/* Megatron's count for a training step on these documents. */
double step_flops(const Pass *training, double tokens, double squared_lengths);

/* The same for full rows, without compiling a pass. */
double training_flops(const Model *model, int64_t rows, int64_t seq_length);
