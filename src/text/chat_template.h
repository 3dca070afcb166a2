/* Where a tokenizer's chat template comes from, and what it is rendered with. */
#pragma once

#include "text/internal.h"

typedef struct Renderers Renderers;

struct ChatTemplate {
    const char *settings; /* the line that chat.py starts with */
    const char *source;   /* of the template that is used without tools */
    bool given;           /* by --chat-template, in place of any that the tokenizer's files hold */
    Renderers *renderers;
};

/* Sets `tokenizer->chat`, unless neither the options nor its files have a template. */
bool chat_template_choose(Arena *arena, const Options *options, Tokenizer *tokenizer, Error *err);

/* Writes the templates that were given beside the tokenizer's saved files, and makes generation stop where turns do. */
bool chat_template_save(const Tokenizer *tokenizer, const char *directory, Error *err);

/* The added token, such as <|im_end|>, with which a template that was given ends an answer; -1 if there is none. */
int32_t given_end_of_turn(Arena *arena, const Tokenizer *tokenizer);

/* Adds a token, unless it is -1 or the tokenizer's end token, to those of the directory's generation_config.json. */
bool save_end_token(Arena *arena, const Tokenizer *tokenizer, int32_t end, const char *directory, Error *err);

Renderers *renderers_new(Arena *arena);
