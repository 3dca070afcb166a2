/* Conversations to tokens, through the tokenizer's chat template. tokenizer_choose applies --chat-template and
 * --chat-template-kwargs. Jinja runs in sandboxed child processes, which start at first use. Many threads may call
 * these functions at once, each with its own arena. The message of an error lacks the place. */
#pragma once

#include "text/tokenizer.h"

typedef struct Conversation {
    Json *messages;       /* a list of objects, each with a "role"; see data/conversation.h */
    Json *tools;          /* optional: a list of function schemas */
    Json *variables;      /* optional: an object for the template, over those of --chat-template-kwargs */
    int64_t first_learnt; /* the assistant's messages before this one are not learnt */
} Conversation;

/* Takes NULL. */
bool chat_has_template(const Tokenizer *tokenizer);

/* Renders the messages and the generation prompt. Sets `*text`, which a NUL follows, and appends its ids; either may
 * be NULL. A tokenizer that is NULL or has no template is the user's error. */
bool chat_prompt(const Tokenizer *tokenizer, Arena *arena, const Conversation *conversation, Bytes *text,
                 TokenList *ids, Error *err);

/* The ids of the whole conversation, and a byte for each: 1 if the assistant wrote it, the end of a turn included.
 * A message whose "weight" or "step_loss_mask" is 0 is not learnt. */
bool chat_document(const Tokenizer *tokenizer, Arena *arena, const Conversation *conversation, TokenList *ids,
                   uint8_t **mask, Error *err);

/* Changes with the template and its variables; 0 without one. Takes NULL. */
uint64_t chat_fingerprint(const Tokenizer *tokenizer);

/* Whether the template may write today's date. Takes NULL. */
bool chat_reads_clock(const Tokenizer *tokenizer);

/* Ends the child processes, until they are needed again. No thread may be rendering. Takes NULL. */
void chat_rest(const Tokenizer *tokenizer);
