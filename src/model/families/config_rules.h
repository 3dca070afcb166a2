/* Applying a family's ConfigRules, for codecs that hold rules of their own. */
#pragma once

#include "model/families/family.h"

bool config_rules_read(Arena *arena, const ConfigRule *rules, const Json *config, Options *options, Error *err);
void config_rules_write(const ConfigRule *rules, const Json *description, Json *config);

/* Sets an option to what a model's files say. */
bool set_from_model(Options *options, const char *name, const char *text, Error *err);

/* Reads an integer key in [1, limit]. If it is absent, `*value` stays; then it must be above 0. */
bool config_count(const Json *config, const char *key, int64_t limit, int64_t *value, Error *err);
