/* How the decoder's layers are cut into segments for a pipeline. Segment i is chunk i / stages of stage i mod stages.
 * The embedding goes with the first; the final norm, multi-token prediction and the head go with the last. */
#pragma once

#include "model/config.h"

typedef struct Segments {
    int count;
    int *starts;   /* [count + 1], in layers */
    int64_t group; /* of micro-batches that go through a chunk before the next */
} Segments;

/* From the pattern's "|", or the flags for stages, or else in equal runs. With one stage there is one segment. */
bool segments_resolve(Arena *arena, const Options *options, const ModelConfig *config, int stages, Segments *segments,
                      Error *err);

/* Whether the options say where to cut. */
bool segments_are_given(const Options *options);

/* Megatron counts a mixer and its MLP as one layer, unless it is given a pattern. The flags for stages do likewise. */
int symbols_in_a_layer(const Options *options, const char *pattern);
