/* Choosing a token from logits. */
#pragma once

#include "base/arena.h"

typedef struct Sampling {
    double temperature; /* 0: the likeliest token, the lowest id on a tie */
    int64_t top_k;      /* 0: no limit */
    double top_p;       /* 1: no limit; it applies after top_k */
} Sampling;

typedef struct Candidate Candidate;

typedef struct Sampler {
    Sampling sampling;
    int32_t vocabulary;
    Candidate *candidates;
} Sampler;

typedef struct Choice {
    int32_t token;
    float logprob; /* the model's own, at temperature 1; not finite if the logits were not */
} Choice;

Sampler sampler_new(Arena *arena, Sampling sampling, int32_t vocabulary);

/* `draw` is uniform in (0, 1). */
Choice sampler_choose(const Sampler *sampler, const float *logits, double draw);
