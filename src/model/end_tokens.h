/* The tokens that end a model's answers. */
#pragma once

#include "model/model.h"

/* Adds those of the tokenizer, config.json and generation_config.json, and the one with which a template that was given
 * ends a turn. */
bool model_end_tokens(Arena *arena, const Model *model, TokenList *tokens, Error *err);

/* Saves the tokenizer, if there is one, and the end tokens that an earlier run's template added. One rank calls it. */
bool model_save_tokenizer(const Model *model, const char *directory, Error *err);
