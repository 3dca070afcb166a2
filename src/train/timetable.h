/* The order in which one stage of a pipeline runs its passes and exchanges their borders: one forward and one backward
 * in turn after a warm-up, interleaved if it has several chunks (Narayanan et al., 2021).
 *
 * All stages are simulated, and every transfer is given the time at which its data is ready. Each stage starts its
 * transfers in that one order, so none can wait for another in a circle, even if sending blocks. */
#pragma once

#include "graph/program.h"

typedef struct PipelineShape {
    int stages, chunks; /* chunks on each stage */
    int64_t micro_batches;
    int64_t group; /* of micro-batches that go through a chunk before the next */
    bool backward;
} PipelineShape;

enum { NO_BUFFER = -1 };

typedef struct Transfer {
    bool sends;
    int peer, buffer;
} Transfer;

typedef LIST(Transfer) Transfers;

typedef struct Turn {
    Direction direction;
    int chunk;
    int64_t micro_batch;
    int slot;          /* of the chunk's: holds the micro-batch from its forward pass to its backward */
    int input, output; /* buffers */
    Transfers awaited; /* one batch, started before the pass, of what became ready while the stage was idle */
    Transfers then;    /* another, started after it */
} Turn;

typedef struct Timetable {
    Turn *turns;
    int64_t count;
    int *slots; /* that each chunk needs */
    int buffers;
} Timetable;

Timetable timetable_new(Arena *arena, const PipelineShape *shape, int stage);
