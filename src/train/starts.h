/* Where a run's state comes from: --model, --load, --pretrained-checkpoint, or the newest checkpoint in --save. */
#pragma once

#include "train/checkpoint.h"

/* Each pointer may be NULL. */
typedef struct Starts {
    const char *model;
    const Checkpoint *loaded; /* --load, to go on from */
    const Checkpoint *saved;  /* the newest in --save, which wins */
    StringList damaged;       /* the newer ones in --save, which were passed over */
    bool from_megatron;       /* the run goes on from `model`, which is Megatron's checkpoint */
    bool fresh_optimiser;     /* it goes on without the optimiser's state or the schedule's position */
} Starts;

/* The checkpoint of braid's that the run goes on from, or NULL. */
static inline const Checkpoint *starts_resumed(const Starts *starts) {
    return starts->saved ? starts->saved : starts->loaded;
}

/* Locks --save for as long as `arena` lives, and verifies the checkpoint to go on from. All ranks call it.
 * With --use-checkpoint-args it also sets the options that the checkpoint supplies. */
bool find_starts(Arena *arena, Options *options, Starts *starts, Error *err);
