/* How many rows each step takes, and when the run ends. Everything is counted in rows, as Megatron does. */
#pragma once

#include "options/options.h"

typedef struct BatchStage {
    int64_t first_row, rows;
} BatchStage;

typedef struct RunLength {
    int64_t micro_rows;
    LIST(BatchStage) stages; /* by first_row, from 0 */
    int64_t iterations;
    int64_t rows;           /* that the run trains on; the last step of one pass over the data may be short */
    int64_t scheduled_rows; /* what the schedules take for the run's length */
    int64_t asked_rows;     /* what Megatron would ask of the data, which fixes their order */
} RunLength;

/* Only the sizes of the batches. It gives --global-batch-size its default. */
bool run_batches_resolve(Arena *arena, Options *options, RunLength *length, Error *err);

/* Then the end. `epoch_rows` is the default length; 0 if the data has no natural end. */
bool run_length_resolve(const Options *options, int64_t epoch_rows, RunLength *length, Error *err);

/* The size of the step that starts after `consumed` rows, the size that steps come to, and the largest of any. */
int64_t step_rows(const RunLength *length, int64_t consumed);
int64_t final_step_rows(const RunLength *length);
int64_t largest_step_rows(const RunLength *length);

/* Before run_batches_resolve: gives each of so many data ranks whole micro-batches of a step, or refuses. */
bool run_batches_deal(Options *options, int data_ranks, Error *err);
