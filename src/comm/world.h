/* This process among those that mpirun or srun started. Without a launcher it is rank 0 of 1, and MPI is not loaded. */
#pragma once

#include "base/error.h"

typedef struct World {
    int rank, ranks;
    int rank_in_node, ranks_in_node;
} World;

/* Tells the user why the job is about to end. It may be called on a thread of braid's own. */
typedef void (*FailureReport)(const Error *err);

/* Joins the other processes, the first time. They are left at the process's exit. */
bool world_start(FailureReport report, Error *err);

const World *world(void);

/* For a rank that has failed. If all do so within a few seconds, as after a wrong flag, rank 0 reports, and it returns.
 * Otherwise it is world_abort. */
void world_fail(const Error *err);

/* Reports the failure as this rank's, and ends every process. */
__attribute__((noreturn)) void world_abort(const Error *err);

/* This rank's share of its host's cores. */
int world_threads(void);
