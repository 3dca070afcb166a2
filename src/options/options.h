/* A run's settings. One table declares every option; the parser, --help, run files, presets and the reference page all
 * read it. Code asks for an option by its flag's name without the dashes. A name that is not in the table, or a getter
 * of the wrong type, is a bug and aborts. */
#pragma once

#include "base/json.h"

typedef struct Options Options;

typedef enum Command {
    COMMAND_TRAIN = 1 << 0,
    COMMAND_SCORE = 1 << 1,
    COMMAND_GENERATE = 1 << 2,
    COMMAND_PREPARE = 1 << 3,
    COMMAND_PEEK = 1 << 4,
    COMMAND_PLAN = 1 << 5,
    COMMAND_CONVERT = 1 << 6,
    COMMAND_RL = 1 << 7,
    COMMAND_CHECK = 1 << 8,
    COMMAND_REPORT = 1 << 9,
} Command;

/* Where a value came from. A later source wins over an earlier one. */
typedef enum OptionSource {
    SOURCE_NONE,     /* no value */
    SOURCE_DEFAULT,  /* the table's */
    SOURCE_DERIVED,  /* worked out from other options or the data */
    SOURCE_PRESET,   /* --preset */
    SOURCE_MODEL,    /* the configuration of --model */
    SOURCE_RUN_FILE, /* run.yaml */
    SOURCE_FLAG,
} OptionSource;

/* What an option is, beyond its type. */
typedef enum OptionTrait {
    TRAIT_MODEL = 1 << 0,   /* it describes the model, and is saved with its weights */
    TRAIT_SHAPE = 1 << 1,   /* the weights depend on it: a user's value that contradicts a loaded model is refused */
    TRAIT_DATA = 1 << 2,    /* it changes which rows a run sees */
    TRAIT_RUN = 1 << 3,     /* it changes the updates: optimiser, schedule, batch, seed */
    TRAIT_IGNORED = 1 << 4, /* it only picks one of Megatron's implementations; the log says so */
    TRAIT_REFUSED = 1 << 5, /* Megatron has it, and braid cannot do what it asks */
} OptionTrait;

/* Every option at its default. Lives as long as `arena`. */
Options *options_new(Arena *arena);
Options *options_copy(Arena *arena, const Options *options);

/* Reads "[run.yaml] [--flag VALUE | --flag=VALUE]...", and then the preset if one is named. */
bool options_parse(Options *options, Command command, int count, const char *const *arguments, Error *err);

/* Sets an option from text, unless a later source has set it. A switch takes "true" or "false", and a list one item.
 * An unknown name or a bad value is the user's error, and so is SOURCE_MODEL contradicting a TRAIT_SHAPE option that
 * the user set. */
bool options_set(Options *options, const char *name, const char *text, OptionSource source, Error *err);

/* As options_set, from a JSON scalar, or an array for a list. */
bool options_set_json(Options *options, const char *name, const Json *value, OptionSource source, Error *err);

/* As options_set with SOURCE_DERIVED, for values that are known to be valid. */
void options_derive_int(Options *options, const char *name, int64_t value);
void options_derive_number(Options *options, const char *name, double value);
void options_derive_text(Options *options, const char *name, const char *text);

OptionSource options_source(const Options *options, const char *name);
bool options_has(const Options *options, const char *name);   /* it has a value */
bool options_given(const Options *options, const char *name); /* the user set it, by flag or run file */

/* Without a value these return false, 0, NULL or an empty list. */
bool options_switch(const Options *options, const char *name);
int64_t options_int(const Options *options, const char *name);
double options_number(const Options *options, const char *name);
const char *options_text(const Options *options, const char *name);
StringList options_list(const Options *options, const char *name);

/* Whether a text option, usually one of fixed choices, has this value. */
bool options_is(const Options *options, const char *name, const char *text);

/* One option's value, NULL if it has none. The caller releases it. */
Json *options_value_json(const Options *options, const char *name);

/* An object of every option that has a value and one of `traits` (0: all), by name. The caller releases it. */
Json *options_to_json(const Options *options, unsigned traits);
