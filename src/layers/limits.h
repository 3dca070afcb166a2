/* What a model demands of a layout: that the ranks along some axes divide its heads, experts and so on. */
#pragma once

#include "comm/mesh.h"

typedef struct Limit {
    Axes axes; /* AXIS_TENSOR, perhaps with AXIS_CONTEXT; or one axis of the experts */
    int64_t count;
    const char *what; /* for the message: "--num-attention-heads" */
    bool or_multiple; /* a multiple of `count` will do too */
} Limit;

typedef struct Limits {
    Arena *arena;
    const RankLayout *layout;
    LIST(Limit) list;
} Limits;

#define limit_ranks(limits, ...) LIST_PUSH((limits)->arena, (limits)->list, (Limit){__VA_ARGS__})

/* Refuses a layout that breaks one, naming the flag and the values that would keep them all. */
bool limits_check(const Limits *limits, Error *err);
