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
    uint64_t sampling_calls;

    Arena *batch_memory;
    Row *row;            /* the last batch */
    const Pass *forward; /* whose activations are in the workspace, waiting for braid_backward */
};

/* Returns `ok`, having copied `err` to the caller's `error`, which may be NULL, if it is false. */
bool api_result(bool ok, const Error *err, braid_error *error);

/* As api_result, and makes `results` the model's. The old ones are freed only now, as the call may have read them. */
bool api_keep_results(braid_model *handle, Arena *results, bool ok, const Error *err, braid_error *error);

/* Joins the other processes, if a launcher started any, and reads the flags. */
bool api_start(Options *options, Command command, const char *const *flags, int count, Error *err);

bool api_is_trainable(const braid_model *handle, Error *err);

/* The model's options with one call's flags over them, which must be among the space-separated `allowed`. With `own`,
 * those flags alone too. */
Options *api_call_options(Arena *arena, const braid_model *handle, const braid_flags *flags, const char *allowed,
                          const Options **own, Error *err);
