#include "generate/sampling.h"

#include <math.h>
#include <stdlib.h>

struct Candidate {
    float weight; /* 1 for the likeliest */
    int32_t token;
};

Sampler sampler_new(Arena *arena, Sampling sampling, int32_t vocabulary) {
    return (Sampler){sampling, vocabulary, ARENA_ARRAY(arena, Candidate, vocabulary)};
}

static int likelier_first(const void *left, const void *right) {
    const Candidate *a = left, *b = right;
    if (a->weight != b->weight) return a->weight > b->weight ? -1 : 1;
    return a->token - b->token;
}

static double total_weight(const Candidate *candidates, int32_t count) {
    double total = 0;
    for (int32_t i = 0; i < count; i++) total += candidates[i].weight;
    return total;
}

/* Sorts enough of the likeliest candidates to the front to hold `count` of them and `weight` in all; sorting a whole
 * vocabulary would take longer than the model's step. Returns how many are sorted. */
static int32_t sort_front(Candidate *candidates, int32_t vocabulary, int64_t count, double weight) {
    int32_t front = 0;
    float floor = 1;
    while (front < vocabulary && (front < count || total_weight(candidates, front) < weight)) {
        floor *= 1e-3F; /* in the end 0, which takes all */
        for (int32_t i = front; i < vocabulary; i++) {
            if (candidates[i].weight < floor) continue;
            const Candidate moved = candidates[i];
            candidates[i] = candidates[front];
            candidates[front++] = moved;
        }
    }
    qsort(candidates, (size_t)front, sizeof *candidates, likelier_first);
    return front;
}

/* The fewest leading candidates whose weight reaches `weight`. */
static int32_t count_to_reach(const Candidate *candidates, int32_t count, double weight) {
    double sum = 0;
    for (int32_t i = 0; i < count; i++) {
        sum += candidates[i].weight;
        if (sum >= weight) return i + 1;
    }
    return count;
}

static int32_t draw_token(const Sampler *sampler, const float *logits, float largest, double draw) {
    const Sampling *s = &sampler->sampling;
    Candidate *candidates = sampler->candidates;
    int32_t count = sampler->vocabulary;
    for (int32_t i = 0; i < count; i++)
        candidates[i] = (Candidate){expf((float)((logits[i] - largest) / s->temperature)), i};
    if (s->top_k > 0 && s->top_k < count) {
        sort_front(candidates, count, s->top_k, 0);
        count = (int32_t)s->top_k;
    }
    if (s->top_p < 1) {
        const double wanted = s->top_p * total_weight(candidates, count);
        count = count_to_reach(candidates, sort_front(candidates, count, 1, wanted), wanted);
    }
    return candidates[count_to_reach(candidates, count, draw * total_weight(candidates, count)) - 1].token;
}

Choice sampler_choose(const Sampler *sampler, const float *logits, double draw) {
    int32_t token = 0;
    for (int32_t i = 1; i < sampler->vocabulary; i++) {
        if (logits[i] > logits[token]) token = i;
    }
    const float largest = logits[token];
    double sum = 0;
    for (int32_t i = 0; i < sampler->vocabulary; i++) sum += expf(logits[i] - largest);
    if (sampler->sampling.temperature > 0 && isfinite(sum)) token = draw_token(sampler, logits, largest, draw);
    return (Choice){token, (float)(logits[token] - largest - log(sum))};
}
