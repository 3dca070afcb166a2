/* The inside of Options, for the readers of flags and run files. */
#pragma once

#include "options/value.h"

typedef struct Setting {
    Value value;
    OptionSource source;
} Setting;

struct Options {
    Arena *arena;
    OptionTable table;
    Setting *settings; /* one for each entry of the table */
};

/* As options_set, but `words` is the whole value. `option` is an entry of this `options`' table. */
bool options_assign(Options *options, const Option *option, StringList words, OptionSource source, Error *err);

/* Refuses an option that `command` has no use for. */
bool option_check_command(Arena *arena, const Option *option, Command command, Error *err);

/* Reads a run file or a preset; `place` names it in errors. Training options that `command` has no use for are
 * checked and left out, so that one file serves a run and then its scoring, sampling and conversion. */
bool options_read_yaml(Options *options, Command command, const char *place, Bytes yaml, OptionSource source,
                       Error *err);
