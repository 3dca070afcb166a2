/* Applying a family's ConfigRules, for codecs that hold rules of their own. */
#pragma once

#include "model/families/family.h"

enum { MAX_BLOCKS = 2048 };

bool config_rules_read(Arena *arena, const ConfigRule *rules, const Json *config, Options *options, Error *err);
void config_rules_write(const ConfigRule *rules, const Json *description, Json *config);

/* Refuses a config without a key that is required for one of the layers `symbols`. */
bool config_rules_require(const ConfigRule *rules, const Json *config, const char *symbols, Error *err);

/* Sets an option to what a model's files say. */
bool set_from_model(Options *options, const char *name, const char *text, Error *err);
bool set_count_from_model(Options *options, const char *name, int64_t count, Error *err);

/* These take a key as a ConfigRule spells it. config_find gives NULL if it is absent or null. */
Json *config_find(const Json *config, const char *key);
void config_put(Json *config, const char *key, Json *value);

/* For the few keys, of one spelling, whose null means something else than their absence. */
bool config_is_null(const Json *config, const char *key);

/* Reads an integer key in [1, limit]. If it is absent, `*value` stays; then it must be above 0. */
bool config_count(const Json *config, const char *key, int64_t limit, int64_t *value, Error *err);

/* A rule that has `blocks`. */
bool block_kinds_read(Arena *arena, const ConfigRule *rule, const Json *config, Options *options, Error *err);
void block_kinds_write(const ConfigRule *rule, const Json *description, Json *config);
