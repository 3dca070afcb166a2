/* How the layers read their options. Every value read is noted, so the notes describe the model exactly: they are what
 * a checkpoint stores, what a family's config.json is written from, and what two models are compared by.
 * The first error sticks, and getters go on returning usable values, so a reader checks `failed` once, at the end. */
#pragma once

#include "options/options.h"

typedef struct Settings {
    Arena *arena;
    const Options *options;
    Json *description; /* option name -> value */
    Error *err;
    bool failed;
} Settings;

bool setting_switch(Settings *settings, const char *name);
const char *setting_text(Settings *settings, const char *name); /* NULL if it has no value */
bool setting_is(Settings *settings, const char *name, const char *text);

/* `fallback` serves if the option has no value. A fallback of 0 means "none", and is not noted. */
int64_t setting_int(Settings *settings, const char *name, int64_t fallback);
double setting_number(Settings *settings, const char *name, double fallback);

/* An option that must have a value. `needed_by` is for the message: "attention". */
int64_t setting_required(Settings *settings, const char *name, const char *needed_by);

/* These note a value that was worked out from several options, in the one spelling that the description uses. */
bool settle_switch(Settings *settings, const char *name, bool value);
int64_t settle_int(Settings *settings, const char *name, int64_t value);
const char *settle_text(Settings *settings, const char *name, const char *value);

/* Fails with a user's error unless `condition` holds. Returns the condition. */
bool settings_check(Settings *settings, bool condition, const char *format, ...) PRINTF_LIKE(3);

/* Fails unless `part`, the value of option `part_name`, divides `whole`, that of `whole_name`. */
void settings_check_divides(Settings *settings, const char *part_name, int64_t part, const char *whole_name,
                            int64_t whole);
