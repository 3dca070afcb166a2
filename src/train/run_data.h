/* The rows of a run, in their order: what `train` trains on and `peek` shows. */
#pragma once

#include "data/dataset.h"
#include "model/model.h"
#include "train/length.h"

typedef struct RunData {
    Dataset *dataset;
    const Tokenizer *tokenizer;
    int32_t seq_length;
    int64_t train_rows;
    RunLength length;
    int64_t validation_interval;     /* in steps */
    int64_t validation_rows;         /* in one validation; 0: there is none */
    int64_t test_rows;               /* likewise */
    int64_t ordered_validation_rows; /* for all the run's validations */
} RunData;

/* Opens the data and counts its rows. Gives the options their defaults that depend on the data. */
bool run_data_for_model(Arena *arena, Options *options, Model *model, RunData *data, Error *err);

/* The most rows that a step or an evaluation takes at once: fewer than a batch, if the whole run has fewer. */
int64_t run_data_rows_in_hand(const Options *options, const RunData *data);

/* Then puts the rows in order, which for very many takes long. */
bool run_data_order(const Options *options, RunData *data, Error *err);

/* Opens and orders, reading the model's configuration and tokenizer if the options name one. */
bool run_data_open(Arena *arena, Options *options, RunData *data, Error *err);
