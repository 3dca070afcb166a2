/* A checkpoint is a model's directory (model/export.h) with the optimiser's moments, trainer.json and checksums. It
 * holds nothing that differs between two runs of the same command. */
#pragma once

#include "model/model.h"
#include "train/optimiser.h"
#include "train/saver.h"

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

/* Starts to write iter_N, whole or not at all: see saver.h. An optional `reference` goes into a directory inside. */
bool checkpoint_save(Saver *saver, Model *model, Model *reference, const RunIdentity *identity,
                     const RunPosition *position, Error *err);

/* Whether braid wrote the directory as a checkpoint, whatever has become of it. */
bool checkpoint_is_braids(Arena *arena, const char *path);

/* Fails with an ERROR_USER, which names the file, if the checkpoint is damaged. It passes format 1, which has no
 * checksums, and the models of other programs. All ranks call it. */
bool checkpoint_verify(Group *all, const char *path, Error *err);

/* Reads all but the tensors' values. The result lives as long as `arena`. */
Checkpoint *checkpoint_open(Arena *arena, const char *path, Error *err);

/* Refuses a checkpoint of another run, naming what differs. The options may allow some changes. */
bool checkpoint_check(const Checkpoint *checkpoint, const Model *model, const RunIdentity *identity,
                      const Options *options, bool with_optimiser, Error *err);

/* Both load the weights, and the second also the moments. */
bool checkpoint_restore_weights(const Checkpoint *checkpoint, Model *model, Error *err);
bool checkpoint_restore(const Checkpoint *checkpoint, Model *model, Error *err);
