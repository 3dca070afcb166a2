/* What becomes of one completion, whichever batch it is in. */
#pragma once

#include "generate/generator.h"

bool completions_share_prompt(const Completion *a, const Completion *b);

/* The key of its random numbers. */
uint64_t completion_key(const Completion *completion, uint64_t seed);

/* The most tokens that it may add. */
int64_t completion_room(const Completion *completion, const Generation *generation);

/* Adds a token and its text, and decides whether that finishes the completion. `tokenizer` may be NULL. */
void completion_add(Arena *arena, Completion *completion, const Generation *generation, const Tokenizer *tokenizer,
                    int32_t token, float logprob);
