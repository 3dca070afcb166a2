/* The table of options as a shell's script for completing command lines. */
#pragma once

#include "options/options.h"

/* `shell` is bash or zsh. `commands` has a bit for each Command, and `other_words` may stand in a command's place. */
bool options_write_completion(FILE *stream, const char *shell, unsigned commands, const char *other_words, Error *err);
