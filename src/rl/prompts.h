/* A file of prompts, with what their rewards need. */
#pragma once

#include "model/model.h"
#include "rl/rules.h"

typedef struct Prompt {
    const char *place; /* "file:line" */
    TokenList ids;
    Bytes text;             /* after the chat template */
    Json *label, *metadata; /* each may be NULL */
    RewardRule rule;        /* without a kind under --reward-command */
    const char *label_text; /* for the rule */
} Prompt;

typedef struct PromptSet {
    const char *name;
    LIST(Prompt) list; /* not empty */
    int64_t longest;
    uint64_t fingerprint;

    bool shuffles;
    uint64_t seed;
    int64_t *order, epoch; /* of the pass that was asked for last */
} PromptSet;

/* `path` may end in @[a:b]. `max_tokens` (0: no limit) bounds a prompt and its response together. */
PromptSet *prompts_read(Arena *arena, const Model *model, const Options *options, const char *path, int64_t max_tokens,
                        Error *err);

/* The prompt at `position` of the endless sequence of passes over the set. */
const Prompt *prompts_at(PromptSet *set, int64_t position);
