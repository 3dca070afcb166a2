/* Megatron's schedules of the learning rate and the weight decay, as functions of the rows consumed before a step. */
#pragma once

#include "train/length.h"
#include "train/optimiser.h"

/* From 1 at progress 0 to 0 at progress 1. */
typedef double (*DecayShape)(double progress);

typedef struct Schedule {
    double peak, floor, initial;
    double vocabulary_peak, vocabulary_floor; /* in their place for the embedding and the output layer */
    double warmup_end, decay_start, decay_end;
    DecayShape decay; /* NULL: constant, or with `inverse_root`, peak * sqrt(warmup_end / rows) */
    bool inverse_root;

    double first_weight_decay, last_weight_decay, run_rows;
    DecayShape weight_decay_shape; /* NULL: constant */
} Schedule;

bool schedule_resolve(const Options *options, const RunLength *length, Schedule *schedule, Error *err);

StepRates schedule_rates(const Schedule *schedule, int64_t rows);
