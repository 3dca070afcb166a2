/* How a run's ranks divide its work. The same ranks are numbered twice, the first index varying fastest:
 *     tensor, context, data, pipeline              for all but routed experts
 *     expert_tensor, expert, expert_data, pipeline for routed experts */
#pragma once

#include "options/options.h"

/* What each rank keeps only a share of, among those that would hold copies. Each includes those before it. */
typedef enum Sharding { SHARDS_NOTHING, SHARDS_OPTIMISER, SHARDS_GRADIENTS, SHARDS_WEIGHTS } Sharding;

typedef struct RankLayout {
    int ranks;
    int tensor, context, data, pipeline;
    int expert_tensor, expert, expert_data;
    bool pipeline_before_data;
    bool sequence; /* between layers the tensor ranks divide the tokens */
    bool headwise; /* how context ranks divide recurrent layers */
    Sharding sharding;
    int instances; /* of the sharded state */
} RankLayout;

/* Lays out `ranks` processes; 0 means the fewest that the flags allow. Without experts, their flags are harmless. */
bool layout_resolve(const Options *options, int ranks, bool has_experts, RankLayout *layout, Error *err);

/* "tensor 2 x data 4, expert 8", leaving out what is 1. */
const char *layout_text(Arena *arena, const RankLayout *layout);

/* "1, 2 or 4": the divisors of `number`, for a message. */
const char *divisors_text(Arena *arena, int64_t number);

int64_t greatest_common_divisor(int64_t a, int64_t b);
