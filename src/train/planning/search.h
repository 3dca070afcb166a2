/* Finds the layouts of a run that fit a cluster, fastest first. Times are predictions; memory is the planner's own. */
#pragma once

#include "train/planning/estimate.h"

typedef struct Proposal {
    RankLayout layout;
    Segments segments;
    Recompute recompute;
    Estimate estimate;
    size_t peak_bytes; /* of its fullest rank */
    StringList flags;  /* that ask for it, beside the user's own */
} Proposal;

typedef LIST(Proposal) Proposals;

/* `model` is placed as one rank. Every choice that the options make is kept. */
Proposals propose_layouts(Arena *arena, const Model *model, const Options *options, const Workload *work);

/* The memory of one stage's ranks: all of it, and of that the parameters' with their gradients and optimiser state. */
typedef struct StageBytes {
    size_t peak, state;
} StageBytes;

StageBytes stage_bytes(const Model *model, const Options *options, const Proposal *proposal, int stage);
