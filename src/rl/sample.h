/* A prompt with a response to it, and all that training learns about that response. */
#pragma once

#include "base/common.h"

/* Every array but `ids` and `routes` has an entry for each token of the response. */
typedef struct Sample {
    const int32_t *ids;                     /* the prompt, then the response */
    int64_t prompt_length, response_length; /* the first is above 0 */
    const uint8_t *mask;                    /* whether a token is learnt; NULL: all are */
    int32_t *routes;                        /* optional: [all tokens but the last, the model's route width] */
    int64_t group;                          /* the same for the responses to one prompt */
    double reward;

    float *logprobs, *entropies;     /* of the model as it is */
    const float *old_logprobs;       /* before this rollout's first update; NULL: they equal `logprobs` */
    const float *sampler_logprobs;   /* optional */
    const float *reference_logprobs; /* optional */
    float *advantages;
} Sample;

static inline int64_t sample_length(const Sample *sample) {
    return sample->prompt_length + sample->response_length;
}

static inline bool sample_learns(const Sample *sample, int64_t token) {
    return !sample->mask || sample->mask[token];
}

static inline int64_t sample_learnt_count(const Sample *sample) {
    int64_t count = 0;
    for (int64_t t = 0; t < sample->response_length; t++) count += sample_learns(sample, t);
    return count;
}
