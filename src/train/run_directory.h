/* The directory of --save: who may write to it, which of its checkpoints is the newest good one, and which are kept. */
#pragma once

#include "comm/exchange.h"

/* Creates the directory, and refuses every other run until `arena` is freed or the process ends. */
bool run_directory_lock(Arena *arena, const char *directory, Error *err);

/* Sets `*path` to the newest checkpoint that is whole, or to NULL if there is no checkpoint at all. Newer ones that are
 * not whole get a warning and join `damaged`. All ranks call it. */
bool run_directory_newest(Arena *arena, Group *all, const char *directory, const char **path, StringList *damaged,
                          Error *err);

/* Removes what a killed run left half done, and renames the `damaged`, so that none counts as a checkpoint. */
bool run_directory_tidy(const char *directory, StringList damaged, Error *err);

typedef struct Retention {
    int64_t newest;   /* so many are kept; 0: all */
    int64_t interval; /* and those at its multiples; 0: none */
} Retention;

Retention retention_from_options(const Options *options);

/* Names a whole checkpoint as the newest, on the disk, and only then removes older ones that braid wrote. */
bool run_directory_advance(const char *directory, int64_t iteration, Retention retention, Error *err);
