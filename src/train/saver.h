/* Saving in the background, one checkpoint at a time. Each rank copies its own bytes to a thread, which writes and
 * syncs them. Once all ranks have, rank 0's thread names the checkpoint and thins the older ones. Only the calling
 * thread talks to other ranks, so all of them make the same calls; and all get the same result. */
#pragma once

#include "graph/params.h"
#include "model/shared_output.h"

typedef struct Saver Saver;

/* For the directory of --save. Freeing `arena` completes a checkpoint that needs no other rank, or else discards it. */
Saver *saver_new(Arena *arena, ParamStore *params, const Options *options, Error *err);

/* Finishes the checkpoint before, and returns once what `fill` writes has been copied. */
bool saver_start(Saver *saver, int64_t iteration, DirectoryFill fill, void *context, Error *err);

/* Each moves the checkpoint in hand along, and reports its failure. The first does not wait. They take NULL. */
bool saver_poll(Saver *saver, Error *err);
bool saver_finish(Saver *saver, Error *err);
