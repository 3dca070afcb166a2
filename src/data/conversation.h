/* The ways in which data sets spell a conversation, each read into the one that chat templates take.
 * Results live as long as `arena` and share parts of the JSON. The message of an error lacks the place. */
#pragma once

#include "text/chat.h"

/* `messages` is a list in OpenAI's or ShareGPT's spelling, or a string, which becomes one message of the user's.
 * `tools` is NULL, a list, or a list as JSON text. */
bool conversation_of(Arena *arena, Json *messages, Json *tools, Conversation *conversation, Error *err);

/* A record with "messages", "conversations", "instruction", or a "prompt" that is a list; and perhaps "system", "tools"
 * and "chat_template_kwargs". As a `prompt` it ends before the assistant's last answer; else it must have an answer. */
bool conversation_from_record(Arena *arena, Json *record, bool prompt, Conversation *conversation, Error *err);

/* Whether the record has a "system" in a form that conversation_from_record passes over. */
bool conversation_ignores_system(const Json *record);

/* chat_prompt of one message of the user's. */
bool chat_prompt_of_text(const Tokenizer *tokenizer, Arena *arena, Bytes text, TokenList *ids, Error *err);
