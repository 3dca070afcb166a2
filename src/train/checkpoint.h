/* A checkpoint is a model's directory (model/export.h) with the optimiser's moments and trainer.json beside it. It
 * holds nothing that differs between two runs of the same command. */
#pragma once

#include "model/model.h"
#include "train/optimiser.h"

#define CHECKPOINT_REFERENCE "reference"

/* How far a run has come. */
typedef struct RunPosition {
    int64_t iteration;
    int64_t rows;           /* of training data */
    int64_t scheduled_rows; /* the same, less those of skipped steps */
    int64_t validation_rows, tokens;
    OptimiserState optimiser;
} RunPosition;

/* What makes a run the run that it is. */
typedef struct RunIdentity {
    uint64_t start, data; /* fingerprints of the first weights and of the tokens */
    int64_t iterations;
    bool scales_loss; /* it is in fp16 */
    bool saves_moments;
    Json *run_options, *data_options;
} RunIdentity;

typedef struct Checkpoint {
    const char *path;
    RunPosition position;
    RunIdentity identity;
    ModelSource model;
    bool is_adapter; /* it holds adapters alone, and `model` only describes their base */
} Checkpoint;

/* Writes run_directory/iter_N, whole or not at all, and then names it as the newest. With keep_last above 0, it removes
 * older checkpoints that braid wrote. `reference` is optional, and goes into a directory of its own inside. */
bool checkpoint_save(Model *model, Model *reference, const RunIdentity *identity, const RunPosition *position,
                     const char *run_directory, int64_t keep_last, Error *err);

/* Reads all but the tensors' values. The result lives as long as `arena`. */
Checkpoint *checkpoint_open(Arena *arena, const char *path, Error *err);

/* Refuses a checkpoint of another run, naming what differs. The options may allow some changes. */
bool checkpoint_check(const Checkpoint *checkpoint, const Model *model, const RunIdentity *identity,
                      const Options *options, bool with_optimiser, Error *err);

/* Loads the weights, and the second also the moments. */
bool checkpoint_restore_weights(const Checkpoint *checkpoint, Model *model, Error *err);
bool checkpoint_restore(const Checkpoint *checkpoint, Model *model, Error *err);
