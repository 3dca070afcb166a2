/* Rewards for responses: by each prompt's rule, or by the user's command. */
#pragma once

#include "generate/generator.h"
#include "rl/prompts.h"

typedef struct Response {
    const Prompt *prompt;
    const int32_t *ids;
    int64_t length;
    Finish finish;
    double reward;
} Response;

typedef struct Judge Judge;

/* Checks the flags. The command starts when it is first needed, and ends with `arena`. */
Judge *judge_open(Arena *arena, const Options *options, const Tokenizer *tokenizer, Error *err);

/* Sets each response's reward. */
bool judge_rewards(Judge *judge, Response *responses, int64_t count, Error *err);

/* Adds the means of the other numbers that the command has answered with since the last call. */
void judge_report(Judge *judge, Json *metrics);
