/* Sampling responses and rewarding them. Groups are dealt to the data ranks in turn. Every rank learns every response's
 * tokens and reward; only the rank that sampled it has its log-probabilities and routes, and trains on it. */
#pragma once

#include "rl/judge.h"
#include "rl/sample.h"

/* What to sample, and how. */
typedef struct Source {
    const char *name; /* of an evaluation; optional */
    PromptSet *prompts;
    Generation generation;
    int64_t group_size;
} Source;

typedef struct Rollout {
    LIST(Sample) samples; /* whole groups, in the order of their prompts */
    int64_t prompts_used;
    bool unrewarded; /* it failed in its rewards, which all ranks then know */

    /* Of all responses that were sampled, kept or not. */
    int64_t responses, response_tokens, truncated;
    double reward_sum;
} Rollout;

static inline bool sample_is_own(const Sample *sample) {
    return sample->sampler_logprobs != NULL;
}

/* Adds a group for each of `count` prompts, which follow those that it has used from position `first` on. */
bool rollout_extend(Arena *arena, Model *model, Judge *judge, const Source *source, int64_t first, int64_t count,
                    Rollout *rollout, Error *err);

/* Samples `round_size` prompts at a time until `groups` groups have rewards that differ, and keeps those. */
bool rollout_fill_with_varied(Arena *arena, Model *model, Judge *judge, const Source *source, int64_t first,
                              int64_t groups, int64_t round_size, Rollout *rollout, Error *err);

/* The samples that this rank trains on, among some. They share the originals' arrays. */
Sample *own_samples(Arena *arena, const Sample *samples, int64_t count, int64_t *own_count);
