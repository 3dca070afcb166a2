/* Routers and indexers choose among near ties, and one rounding can turn a choice. Two runs can be compared closely
 * only if the second takes the choices of the first. This records and replays them at the table of kernels, so it
 * reaches those of MTP and of indexers too, which a row's routes do not. */
#pragma once

#include "model/model.h"

typedef struct Chosen {
    int32_t *entries; /* [tokens, width] */
    int64_t tokens, width;
} Chosen;

typedef struct Choices {
    Arena *arena;
    LIST(Chosen) calls;         /* in the order of a run */
    int64_t replayed, differed; /* entries; and of those, the ones that the replaying runs would not have chosen */
} Choices;

/* Which tokens of the recorded run a run's first tokens are. */
typedef struct Replayed {
    int64_t first, tokens;
} Replayed;

/* Until `arena` is freed, the model's next run records into `choices` if they are empty, and else replays them. */
void choices_follow(Arena *arena, Model *model, Choices *choices, Replayed replayed);
