/* A target hands one input to one of braid's readers, and then uses what was read. A refusal is a good outcome. A
 * crash, a sanitiser's report, a broken REQUIRE, a leak or a hang is a finding. */
#pragma once

#include "base/file.h"
#include "options/options.h"

/* Parts an input that stands for several files or values. */
#define PART_MARK "\n<<part>>\n"

typedef struct Trial {
    Arena *arena;
    Bytes input;           /* what take_part has left of it */
    const char *directory; /* empty, for this input's files */
    Error *err;
} Trial;

typedef struct Target {
    const char *name;       /* of its folders under seeds/ and findings/ */
    bool (*read)(Trial *t); /* false: the input was refused */
} Target;

/* Each ends with a zeroed entry. */
extern const Target data_targets[], model_targets[], option_targets[], text_targets[];

/* NULL if there is none. */
const Target *target_named(const char *name);

/* Runs from the repository's root. `directory` is made anew. */
bool target_run(const Target *target, Bytes input, const char *directory, Error *err);

/* The next part of the input; empty after the last. The second cuts it at its first NUL. */
Bytes take_part(Trial *t);
const char *take_text(Trial *t);

/* Each makes a file in the trial's directory, and returns its path. */
const char *put_file(const Trial *t, const char *name, Bytes content);
const char *put_part(Trial *t, const char *name);
const char *put_copy(const Trial *t, const char *name, const char *source);

/* Options that must be valid, from "name value name value ...". */
Options *trial_options(const Trial *t, const char *pairs);
