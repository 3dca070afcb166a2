/* Continuing prompts with caches. Each completion holds a slot while it runs, and a freed slot goes to the next in
 * line. Neighbours with the same prompt share one prefill. Tokens are drawn on the device. */
#pragma once

#include "model/pass.h"

typedef struct Sampling {
    double temperature; /* 0: the likeliest token, the lowest id on a tie */
    int64_t top_k;      /* 0: no limit */
    double top_p;       /* 1: no limit; it applies after top_k */
} Sampling;

typedef enum Finish {
    FINISH_NOT_YET,
    FINISH_END_TOKEN,
    FINISH_STOP_TOKEN,
    FINISH_STOP_STRING,
    FINISH_LENGTH,
} Finish;

/* The caller sets the first group of members, and leaves the rest zero. */
typedef struct Completion {
    const int32_t *prompt;
    int64_t prompt_length; /* above 0 */
    int64_t sample;        /* tells apart the completions of one prompt: see completions_number */

    TokenList tokens; /* those added, with the one that finished it */
    LIST(float) logprobs;
    LIST(int32_t) routes; /* if asked for: those of every token that was an input, which the last never is */
    Finish finish;
    bool not_finite; /* its logits were not, which failed the generation */

    /* With a tokenizer: valid UTF-8 and no NUL after it, without an end token, a stop token, or a stop string and what
     * follows that. The first `settled` bytes can no longer turn out to be a stop string's start. */
    LIST(char) text;
    int64_t settled;
    TextDecoder decoder;
} Completion;

typedef struct Generation {
    Sampling sampling;
    /* A completion's draws depend on this, its prompt and its `sample`. On the CPU so does all of its result. */
    uint64_t seed;
    int64_t max_new_tokens, max_slots;
    int64_t max_tokens; /* of a prompt and its completion together; 0: no limit */
    TokenList end_tokens, stop_tokens;
    StringList stop_strings;
    bool tempered_logprobs; /* they are at the sampling temperature, if that is above 0, rather than at 1 */
    bool returns_routes;

    /* Optional: called after each token that is added. */
    void (*observer)(const Completion *completion, int64_t index, void *context);
    void *context;
} Generation;

/* Refuses a layout of ranks that sampling cannot use. */
bool generation_check_layout(const Options *options, Error *err);

/* The settings that the options of `generate` give. */
bool generation_resolve(Arena *arena, const Model *model, const Options *options, Generation *generation, Error *err);

/* Sets the stop strings and tokens from the two list options of these names. */
bool generation_read_stops(Arena *arena, const Model *model, const Options *options, const char *strings_name,
                           const char *tokens_name, Generation *generation, Error *err);

/* Gives each completion, as its `sample`, the number of earlier ones with the same prompt. */
void completions_number(Completion *completions, int64_t count);

/* "end", "stop" or "length". */
const char *finish_name(Finish finish);

/* Finishes every completion. Their lists grow in `arena`. All ranks call it; those of one tensor group with the same
 * completions, the others with any or none. */
bool generate(Arena *arena, Model *model, const Generation *generation, Completion *completions, int64_t count,
              Error *err);
