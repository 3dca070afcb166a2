/* Continuing prompts with caches. Each prompt holds a slot while it runs, and a freed slot goes to the next in line. */
#pragma once

#include "generate/sampling.h"
#include "model/pass.h"

typedef struct Completion {
    const int32_t *prompt;
    int64_t prompt_length; /* above 0 */
    TokenList tokens;      /* those added, with the end token if it came */
    LIST(float) logprobs;
    LIST(int32_t) routes; /* if asked for: those of every token that was an input, which the last never is */
    bool ended;           /* by an end token */
    bool finished;
} Completion;

typedef struct Generation {
    Sampling sampling;
    uint64_t seed; /* a completion's draws depend on this and its index, not on what shares its batch */
    int64_t max_new_tokens, max_slots;
    TokenList end_tokens;
    bool returns_routes;

    /* Optional: called after each token that is added. */
    void (*observer)(const Completion *completion, int64_t index, void *context);
    void *context;
} Generation;

/* The settings that the options give, with the end tokens of the model's tokenizer and configuration files. */
bool generation_resolve(Arena *arena, const Model *model, const Options *options, Generation *generation, Error *err);

/* Finishes every completion. Their lists grow in `arena`. */
bool generate(Arena *arena, Model *model, const Generation *generation, Completion *completions, int64_t count,
              Error *err);
