/* What the files of the C API share. */
#pragma once

#include "braid.h"
#include "model/pass.h"
#include "train/optimiser.h"

struct braid_model {
    Arena *arena;
    Arena *results; /* what the last call returned */
    Options *options;
    Model *model;
    Optimiser *optimiser; /* NULL unless it is trainable */

    Arena *batch_memory;
    Row *row;            /* the last batch */
    const Pass *forward; /* whose activations are in the workspace, waiting for braid_backward */
};

/* Returns `ok`, having copied `err` to the caller's `error`, which may be NULL, if it is false. */
bool api_result(bool ok, const Error *err, braid_error *error);
